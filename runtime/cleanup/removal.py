"""The steps that `prune` and `delete` share: saying what would go, and removing it.

Both commands first work out a `Removal`, and act on it only once the caller has confirmed it. The ledger lets go of
files before they are deleted, so a kill leaves only work to finish. The catch is a full disk, which has no room for
that entry. There, just enough of what is to go anyway is deleted first.
"""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ...core.errors import BadInputError, BusyError
from ...core.records import Record
from ...storage.run import layout
from ...storage.run.ledger import Head
from ...storage.run.state import RunState
from ...storage.store import Store, seal, urls
from ...storage.store.folder import PARTIAL, DiskFullError
from ...storage.store.transfers import overlapped
from .files import Sizes, borrowers, own_files, run_files, sharing_marks, token_files

IN_USE = "Stop it first, with `milepost pause --wait`. Nothing was deleted."
LAST_FOLDERS = (layout.LEDGER, layout.SWEEP, layout.STAGES)
"""Such a folder says what its place is, so it is the last to go."""
_KINDS = {
    layout.CHECKPOINTS: "checkpoints",
    layout.DATA: "data",
    layout.METRICS: "metrics",
    layout.ROLLUPS: "metrics",
    layout.LEDGER: "ledger",
}

_ROOM_RECORDS = 4  # Pruning writes three entries, and each may be a little larger than the newest.
_ROOM_MARGIN_BYTES = 64 * 1024  # This is for folders, heartbeats and the rounding of each file to whole blocks.


class Removal(Record):
    run: str
    done: bool = False
    """This is false where it only shows what would go."""
    files: int
    bytes: int
    bytes_by_kind: dict[str, int]
    dropped_steps: tuple[int, ...]
    """The checkpoints of these steps go. For a sweep or stages, that is in at least one of its runs."""
    kept_steps: tuple[int, ...]
    other_files: int
    """This many files in its folder stay, since Milepost did not write them or other runs may use them."""
    shared_bytes: int = 0
    """Tokens of this size stay, since other runs may use them."""
    arms: tuple[str, ...] = ()
    """For a sweep, these are the arms that it applies to."""
    stages: tuple[str, ...] = ()
    """For a run with stages, these are the stages that it applies to."""
    found: bool = True
    """This is false where `delete` finds neither a run nor a sweep."""


Confirm = bool | Callable[[Removal], bool]
"""Whether to go ahead, or a function that is shown what would go and decides."""


def is_confirmed(yes: Confirm, removal: Removal) -> bool:
    return yes(removal) if callable(yes) else yes


def removal_of(store: Store, own: Sizes, everything: Sizes, *, only: Sizes | None = None) -> Removal:
    """Describes the removal of a run's `own` files, or of `only` some. `everything` is all that its folder holds."""
    to_delete = own if only is None else only
    left_alone = {path: size for path, size in everything.items() if path not in own}
    bytes_by_kind: Counter[str] = Counter()
    for path, size in to_delete.items():
        folder = path.partition("/")[0]
        bytes_by_kind[_KINDS.get(folder, "other")] += size
    return Removal(
        run=store.url,
        files=len(to_delete),
        bytes=sum(to_delete.values()),
        bytes_by_kind=dict(bytes_by_kind),
        dropped_steps=(),
        kept_steps=(),
        other_files=len(left_alone),
        shared_bytes=sum(token_files(left_alone).values()),
    )


def added_up(group: Store, members: Sequence[Removal], own: Removal | None = None) -> Removal:
    """Adds up the removals of a sweep's arms or of a run's stages, and that of its `own` files."""
    parts = [*members, own] if own else members
    names = tuple(urls.basename(member.run) for member in members)
    are_arms = any(layout.enclosing_sweep(member.run) == group.url for member in members)
    kinds = sorted({kind for part in parts for kind in part.bytes_by_kind})
    return Removal(
        run=group.url,
        files=sum(part.files for part in parts),
        bytes=sum(part.bytes for part in parts),
        bytes_by_kind={kind: sum(part.bytes_by_kind.get(kind, 0) for part in parts) for kind in kinds},
        dropped_steps=tuple(sorted({step for member in members for step in member.dropped_steps})),
        kept_steps=tuple(sorted({step for member in members for step in member.kept_steps})),
        other_files=sum(part.other_files for part in parts),
        shared_bytes=sum(part.shared_bytes for part in parts),
        arms=names if are_arms else (),
        stages=() if are_arms else names,
    )


def files_of_run(store: Store, sizes: Sizes, state: RunState | None, *, shared_tokens: bool) -> Sizes:
    """Picks the files that are the run's to delete. `shared_tokens` vouches that no other run uses its tokens."""
    if shared_tokens:
        require_unborrowed(store, borrowers(store))
        return run_files(sizes) | token_files(sizes) | sharing_marks(sizes)
    if not state or not token_files(sizes):
        return run_files(sizes)
    return own_files(sizes, state, lent=bool(borrowers(store)))


def require_unborrowed(store: Store, others: Sequence[str]) -> None:
    if others:
        raise BadInputError(
            f"{others[0]} uses the tokens in {store.url}/{layout.DATA}.",
            "Delete that run first, or leave --shared-tokens out.",
        )


def require_unmoved(store: Store, head: Head) -> None:
    """Raises BusyError if anyone has written to the ledger since `head` was read."""
    if store.age(layout.entry_path(head.next_slot)) is not None:
        raise BusyError(f"Another process has just started {store.url}.", "Wait until it has stopped, and try again.")


def make_room(store: Store, record: Record, expendable: Iterable[str]) -> None:
    """On a full disk, deletes `expendable` files one by one until a few copies of `record` fit."""
    if not urls.is_local(store.url):
        return
    size = _ROOM_RECORDS * len(seal(record)) + _ROOM_MARGIN_BYTES
    if _has_room(store, size):
        return
    store.discard_partial_writes()
    for path in expendable:
        if _has_room(store, size):
            return
        store.delete(path)


def _has_room(store: Store, size: int) -> bool:
    """Tries a write, since the free space does not show a quota. It is of random bytes, which cannot be compressed."""
    probe = f"{PARTIAL}/{secrets.token_hex(16)}"
    try:
        store.write(probe, os.urandom(size))
    except DiskFullError:
        return False
    store.delete(probe)
    return True


def delete_files(store: Store, paths: Iterable[str]) -> None:
    for _ in overlapped(store.delete, paths, at_once=8):
        pass


def delete_folders(store: Store, paths: Iterable[str]) -> None:
    """Deletes the folders above `paths`, the deepest first. One that still holds anything stays."""
    folders: set[str] = set()
    for path in paths:
        names = path.split("/")[:-1]
        folders.update("/".join(names[:depth]) for depth in range(1, len(names) + 1))
    for folder in sorted(folders - set(LAST_FOLDERS), key=len, reverse=True):
        store.delete(f"{folder}/")
