"""Frees the storage of a run or a sweep.

The ledger lets go of files before they are deleted, so a kill leaves only work to finish. A full disk has no room for
that entry. There, just enough of what is to go anyway is deleted first.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..core.config.loading import nest
from ..core.errors import BadInputError, BusyError, DamagedError
from ..core.records import Record
from ..data.dataset.leases import LENT_MARK
from ..runtime.pruning import Sizes, borrowers, own_files, pruned, run_files, sharing_marks, spare_files, token_files
from ..runtime.setup.target import open_target, run_of
from ..runtime.sweeps.arm_status import read_standings
from ..runtime.sweeps.definition import open_sweep
from ..storage import sweeps
from ..storage.run import control, layout
from ..storage.run.checkpoints import check_intact
from ..storage.run.ledger import CLUTTER, Head, Writer, no_run, read_unchecked_head, sweep_definitions
from ..storage.run.state import RunState
from ..storage.store import Store, open_store, seal, urls
from ..storage.store.folder import PARTIAL, DiskFullError
from ..storage.store.transfers import overlapped
from .training import Path

_IN_USE = "Stop it first, with `milepost pause --wait`. Nothing was deleted."
_KINDS = {layout.CHECKPOINTS: "checkpoints", layout.DATA: "data", layout.METRICS: "metrics", layout.LEDGER: "ledger"}
_TOKEN_FOLDERS = ("datasets", "pieces", "shards")  # They go in this order, so that no manifest outlives its shards.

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
    """The checkpoints of these steps go. For a sweep, that is in at least one arm."""
    kept_steps: tuple[int, ...]
    other_files: int
    """This many files in its folder stay, since Milepost did not write them or other runs may use them."""
    shared_bytes: int = 0
    """Tokens of this size stay, since other runs may use them."""
    arms: tuple[str, ...] = ()
    """For a sweep, these are the arms that it applies to."""
    found: bool = True
    """This is false where `delete` finds neither a run nor a sweep."""


Confirm = bool | Callable[[Removal], bool]


class _Pruning(NamedTuple):
    """What pruning one run comes to."""

    store: Store
    head: Head
    before: RunState
    after: RunState
    spare: Sizes
    removal: Removal

    @property
    def has_work(self) -> bool:
        return bool(self.spare or self.after != self.before or self.before.claim)


def prune(
    run: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    for_export: bool = False,
    shared_tokens: bool = False,
    yes: Confirm = False,
) -> Removal:
    """Deletes the checkpoints that `keep` lets go or a rollback has set aside, and unused tokens.

    `overrides` tighten `keep`, as in {"keep.last": 2}. `for_export` leaves a complete run only what exporting needs.
    `shared_tokens` vouches that no other run uses the run's tokens, though they are marked so. For a sweep, each arm is
    pruned and the tokens stay. Nothing goes unless `yes` is true, or is a function that returns true for what would go.
    """
    overrides = overrides or {}
    if others := sorted(set(nest(overrides)) - {"keep"}):
        raise BadInputError(f"prune changes only `keep`, not `{others[0]}`.", "Try: --set keep.last=2")
    if sweep_definitions(store := run_of(os.fspath(run))):
        if shared_tokens:
            raise BadInputError("A sweep's tokens go only with the whole sweep.", "Leave --shared-tokens out.")
        prunings = _plan_pruning_of_arms(store, overrides, for_export=for_export)
        removal = _added_up(store, [pruning.removal for pruning in prunings])
    else:
        prunings = [_plan_pruning(os.fspath(run), overrides, for_export=for_export, shared_tokens=shared_tokens)]
        removal = prunings[0].removal
    if not _agreed(yes, removal):
        return removal
    # On a full disk, the arm that frees the most makes room for the entries of the others.
    prunings = sorted((it for it in prunings if it.has_work), key=lambda it: -it.removal.bytes)
    for pruning in prunings:
        _require_intact(pruning)
    for pruning in prunings:
        _prune(pruning, shared_tokens=shared_tokens)
    return removal.replace(done=True)


def _plan_pruning_of_arms(store: Store, overrides: Mapping[str, Any], *, for_export: bool) -> list[_Pruning]:
    """An arm that was dropped, has diverged or was removed may not be complete, and then keeps its optimizer."""
    sweep = open_sweep(store.url)
    if for_export and not all(standing.is_done for standing in read_standings(sweep, decide=False)):
        raise BadInputError(
            f"The sweep at {store.url} is not complete.",
            "Train it to the end first, or prune its complete arms by name.",
        )
    prunings = []
    for arm in _arms_of(store, sweep.definition):
        if state := read_unchecked_head(arm).state:
            prunings.append(_plan_pruning(arm.url, overrides, for_export=for_export and state.finished))
    return prunings


def _plan_pruning(run: str, overrides: Mapping[str, Any], *, for_export: bool, shared_tokens: bool = False) -> _Pruning:
    from ..runtime.session.claim import require_free

    target = open_target(run, overrides)
    store, head, before = target.store, target.head, target.head.state
    if not before:
        raise no_run(store)
    require_free(store, head, remedy=_IN_USE)
    if head.unreadable:
        raise DamagedError(f"The newest entry of {store.url} is damaged.", "Start the run once, which passes over it.")
    if for_export and not before.finished:
        raise BadInputError(
            f"{store.url} is not complete, and could never be finished without its optimizer and tokens.",
            "Train it to the end first. To keep only these weights, export them and delete the run.",
        )
    after = before.replace(config=before.config.model_copy(update={"keep": target.config.keep}))
    after = pruned(control.with_pause(store, head, after), for_export=for_export)
    sizes = store.sizes()
    files = _files_of_run(store, sizes, after, shared_tokens=shared_tokens)
    spare = spare_files(store, files, after, head.next_slot) | sharing_marks(files)
    removal = _removal(store, spare, _left_alone(sizes, files)).replace(
        dropped_steps=tuple(sorted(each.step for each in before.stored_checkpoints if each not in after.checkpoints)),
        kept_steps=tuple(each.step for each in after.checkpoints),
    )
    return _Pruning(store, head, before, after, spare, removal)


def _require_intact(pruning: _Pruning) -> None:
    """The checkpoints that go may be all that a damaged one could fall back on."""
    state = pruning.after
    if state.latest and (pruning.removal.dropped_steps or state.reduced):
        check_intact(pruning.store, state.latest, with_optimizer=not state.reduced)


def _prune(pruning: _Pruning, *, shared_tokens: bool) -> None:
    from ..runtime.session.claim import holding

    store, state = pruning.store, pruning.after
    _make_room(store, state, _least_useful_first(pruning))
    with holding(store, pruning.head, state.config, state) as hold:
        # An upload may go once neither of the two newest entries lists it.
        hold.writer.append("discard", hold.writer.state, "Pruned for export." if state.reduced else "Pruned.")
        hold.writer.sweep()
        # A person may have taken long to agree, and another run may have borrowed the tokens meanwhile.
        files = _files_of_run(store, store.sizes(), state, shared_tokens=shared_tokens)
        spare = [path for path in pruning.spare if path in files]
        for folder in (*_TOKEN_FOLDERS, "leases", PARTIAL):
            _delete(store, _below(spare, f"{layout.DATA}/{folder}"))
        _delete(store, (path for path in spare if not path.startswith(f"{layout.DATA}/")))
        _delete_folders(store, pruning.spare)


def _least_useful_first(pruning: _Pruning) -> Iterator[str]:
    """Yields the spare files for as long as nobody else has written to the ledger."""
    listed = {checkpoint.id for checkpoint in pruning.before.stored_checkpoints}
    kept = {checkpoint.id for checkpoint in pruning.after.checkpoints}

    def usefulness(path: str) -> tuple[bool, bool, bool]:
        _, upload, name = path.split("/")
        return upload in kept, upload in listed, not name.startswith("optimizer-")

    paths = sorted(_below(pruning.spare, layout.CHECKPOINTS), key=usefulness)
    for folder in _TOKEN_FOLDERS:
        paths += _below(pruning.spare, f"{layout.DATA}/{folder}")
    for path in paths:
        _require_unmoved(pruning.store, pruning.head)
        yield path


def delete(run: Path, *, shared_tokens: bool = False, yes: Confirm = False) -> Removal:
    """Deletes a run or a sweep, also a damaged one. Where it is gone already, `found` is false.

    `shared_tokens` vouches that no other run uses its tokens, though they are marked so. Nothing goes unless `yes` is
    true, or is a function that returns true for what would go.
    """
    store = run_of(os.fspath(run))
    if sweep_definitions(store):
        return _delete_sweep(store, yes, shared_tokens=shared_tokens)
    head = read_unchecked_head(store)
    if not head.next_slot:
        return _delete_remains(store, yes, shared_tokens=shared_tokens)
    if not head.state:
        raise DamagedError(f"No entry of {store.url}/{layout.LEDGER} is readable.", "Delete its files by hand.")
    removal = _plan_deleting(store, head, shared_tokens=shared_tokens)
    if not _agreed(yes, removal):
        return removal
    _delete_run(store, head, shared_tokens=shared_tokens)
    return removal.replace(done=True)


def _plan_deleting(store: Store, head: Head, *, shared_tokens: bool) -> Removal:
    from ..runtime.session.claim import require_free

    require_free(store, head, remedy=_IN_USE)
    sizes = store.sizes()
    files = _files_of_run(store, sizes, head.state, shared_tokens=shared_tokens)
    checkpoints = head.state.stored_checkpoints if head.state else ()
    removal = _removal(store, files, _left_alone(sizes, files))
    return removal.replace(dropped_steps=tuple(sorted(each.step for each in checkpoints)))


def _delete_run(store: Store, head: Head, *, shared_tokens: bool) -> None:
    state, last_slot = head.state, head.next_slot - 1
    if state:
        store.retry_seconds = state.config.chunk.outage_minutes * 60
    if state and not state.deleted:
        _make_room(store, state, _checkpoint_files(store, head))
        # This entry fences any other writer, and is the last file to go. Deleting cannot wait for room for it.
        with suppress(DiskFullError):
            Writer(store, head).append("discard", state.replace(deleted=True, claim=None, checkpoints=()), "Deleted.")
            last_slot += 1
    # A person may have taken long to agree.
    files = _files_of_run(store, store.sizes(), state, shared_tokens=shared_tokens)
    last = layout.entry_path(max(0, last_slot))
    _delete(store, (path for path in files if not path.startswith(f"{layout.LEDGER}/")))
    _delete(store, (path for path in _below(files, layout.LEDGER) if path != last))
    _delete_folders(store, [*files, *_local_folders(store, layout.FOLDERS)])
    store.delete(last)
    _delete_root(store)


def _checkpoint_files(store: Store, head: Head) -> Iterator[str]:
    """Yields the oldest first, for as long as nobody else has written to the ledger."""
    for path in _below(run_files(store.sizes()), layout.CHECKPOINTS):
        _require_unmoved(store, head)
        yield path


def _delete_sweep(store: Store, yes: Confirm, *, shared_tokens: bool) -> Removal:
    """Removed arms go too, since their tokens do."""
    definition, next_number = _last_readable_definition(store)
    arms = [(arm, read_unchecked_head(arm)) for arm in _arms_of(store, definition)]
    removals = [_plan_deleting(arm, head, shared_tokens=False) for arm, head in arms if head.next_slot]
    sizes, arm_urls = store.sizes(), {arm.url for arm, _ in arms}
    files = _files_of_sweep(store, sizes, arm_urls, shared_tokens=shared_tokens)
    removal = _added_up(store, removals, _removal(store, files, _left_alone(sizes, files)))
    removal = removal.replace(other_files=len(sizes) - removal.files)
    if not _agreed(yes, removal):
        return removal
    if not definition.deleted:
        _make_room(store, definition, (it for arm, head in arms for it in _checkpoints_of_arm(store, arm, head)))
        # No process starts an arm after this definition, which is the last file to go.
        with suppress(DiskFullError):
            if not sweeps.publish_definition(store, definition.replace(number=next_number, deleted=True)):
                raise BusyError(f"Another process has just changed {store.url}.", "Look at it, and delete it again.")
    for arm, head in arms:
        _require_unmoved(arm, head)
        _delete_run(arm, head, shared_tokens=False)
    files = _files_of_sweep(store, store.sizes(), arm_urls, shared_tokens=shared_tokens)
    last = f"{layout.SWEEP}/{sweep_definitions(store)[-1]}"
    _delete(store, (path for path in files if path != last))
    _delete_folders(store, [f"{layout.ARMS}/", *files, *_local_folders(store, [layout.DATA])])
    store.delete(last)
    _delete_root(store)
    return removal.replace(done=True)


def _checkpoints_of_arm(sweep: Store, arm: Store, head: Head) -> Iterator[str]:
    folder = arm.url.removeprefix(f"{sweep.url}/")
    return (f"{folder}/{path}" for path in _checkpoint_files(arm, head))


def _last_readable_definition(store: Store) -> tuple[sweeps.Definition, int]:
    """Also returns the number that the next one must have."""
    names = sweep_definitions(store)
    for name in reversed(names):
        if definition := store.read_record(f"{layout.SWEEP}/{name}", sweeps.Definition):
            return definition, int(names[-1].removesuffix(".json")) + 1
    raise DamagedError(
        f"No definition in {store.url}/{layout.SWEEP} is readable.", "Delete each arm by name, and the rest by hand."
    )


def _arms_of(store: Store, definition: sweeps.Definition) -> list[Store]:
    """Includes the removed ones. Each is opened by itself, since a store stages its writes at its own root."""
    return [open_store(sweeps.arm_store(store, arm).url) for arm in (*definition.arms, *definition.removed)]


def _delete_remains(store: Store, yes: Confirm, *, shared_tokens: bool) -> Removal:
    """An earlier `delete` may have left shared tokens, and a kill after its last file leaves empty folders."""
    names = set(store.names()) - CLUTTER
    was_cut_short = any(f"{name}/" in names and not store.names(name) for name in (layout.LEDGER, layout.SWEEP))
    data_names = {name.removesuffix("/") for name in store.names(layout.DATA)}
    holds_other_files = names - {f"{layout.DATA}/"} or data_names - {*layout.DATA_FOLDERS, PARTIAL}
    frees_tokens = shared_tokens and data_names & layout.DATA_FOLDERS
    if holds_other_files and not (was_cut_short or frees_tokens):
        raise no_run(store)
    sizes, files = store.sizes(), {}
    if frees_tokens:
        _require_unborrowed(store, borrowers(store))
        files = token_files(sizes) | sharing_marks(sizes)
    removal = _removal(store, files, _left_alone(sizes, files)).replace(found=False)
    if not _agreed(yes, removal):
        return removal
    _delete(store, files)
    if frees_tokens:
        _delete_folders(store, [*files, *_local_folders(store, [layout.DATA])])
    _delete_root(store)
    return removal.replace(done=True)


def _files_of_run(store: Store, sizes: Sizes, state: RunState | None, *, shared_tokens: bool) -> Sizes:
    if shared_tokens:
        _require_unborrowed(store, borrowers(store))
        return run_files(sizes) | token_files(sizes) | sharing_marks(sizes)
    if not state or not token_files(sizes):
        return run_files(sizes)
    return own_files(sizes, state, lent=bool(borrowers(store)))


def _files_of_sweep(store: Store, sizes: Sizes, arms: set[str], *, shared_tokens: bool) -> Sizes:
    """Leaves out those of its arms. Their leases do not keep the tokens, but the mark of another run does."""
    files = {path: size for path, size in sizes.items() if sweeps.OWN_FILE.fullmatch(path)}
    others = borrowers(store, own_arms=arms)
    if shared_tokens:
        _require_unborrowed(store, others)
    elif others or f"{layout.DATA}/{LENT_MARK}" in sizes:
        return files
    return files | token_files(sizes) | sharing_marks(sizes)


def _require_unborrowed(store: Store, others: Sequence[str]) -> None:
    if others:
        raise BadInputError(
            f"{others[0]} uses the tokens in {store.url}/{layout.DATA}.",
            "Delete that run first, or leave --shared-tokens out.",
        )


def _require_unmoved(store: Store, head: Head) -> None:
    if store.age(layout.entry_path(head.next_slot)) is not None:
        raise BusyError(f"Another process has just started {store.url}.", "Wait until it has stopped, and try again.")


def _make_room(store: Store, record: Record, expendable: Iterable[str]) -> None:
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
    """Only a write tells, since a quota is not seen in the free space. Random bytes cannot be compressed."""
    probe = f"{PARTIAL}/{secrets.token_hex(16)}"
    try:
        store.write(probe, os.urandom(size))
    except DiskFullError:
        return False
    store.delete(probe)
    return True


def _left_alone(sizes: Sizes, files: Sizes) -> Sizes:
    return {path: size for path, size in sizes.items() if path not in files}


def _removal(store: Store, files: Sizes, left_alone: Sizes) -> Removal:
    by_kind: dict[str, int] = {}
    for path, size in files.items():
        kind = _KINDS.get(path.partition("/")[0], "other")
        by_kind[kind] = by_kind.get(kind, 0) + size
    return Removal(
        run=store.url,
        files=len(files),
        bytes=sum(files.values()),
        bytes_by_kind=by_kind,
        dropped_steps=(),
        kept_steps=(),
        other_files=len(left_alone),
        shared_bytes=sum(token_files(left_alone).values()),
    )


def _added_up(sweep: Store, arms: Sequence[Removal], own: Removal | None = None) -> Removal:
    parts = [*arms, own] if own else arms
    kinds = sorted({kind for part in parts for kind in part.bytes_by_kind})
    return Removal(
        run=sweep.url,
        files=sum(part.files for part in parts),
        bytes=sum(part.bytes for part in parts),
        bytes_by_kind={kind: sum(part.bytes_by_kind.get(kind, 0) for part in parts) for kind in kinds},
        dropped_steps=tuple(sorted({step for arm in arms for step in arm.dropped_steps})),
        kept_steps=tuple(sorted({step for arm in arms for step in arm.kept_steps})),
        other_files=sum(part.other_files for part in parts),
        shared_bytes=sum(part.shared_bytes for part in parts),
        arms=tuple(urls.basename(arm.run) for arm in arms),
    )


def _agreed(yes: Confirm, removal: Removal) -> bool:
    return yes(removal) if callable(yes) else yes


def _below(paths: Iterable[str], folder: str) -> list[str]:
    return [path for path in paths if path.startswith(f"{folder}/")]


def _delete(store: Store, paths: Iterable[str]) -> None:
    for _ in overlapped(store.delete, paths, at_once=8):
        pass


def _local_folders(store: Store, names: Iterable[str]) -> list[str]:
    """Lists the folders in `names` at any depth, since a kill may have left some without a file."""
    if not urls.is_local(store.url):
        return []
    found = (folder for name in names for folder, _, _ in os.walk(f"{store.url}/{name}"))
    return [f"{os.path.relpath(folder, store.url)}/" for folder in found]


def _delete_folders(store: Store, paths: Iterable[str]) -> None:
    """Deletes the folders above `paths`, the deepest first. One that still holds anything stays."""
    parts = (path.split("/")[:-1] for path in paths)
    folders = {"/".join(each[:depth]) for each in parts for depth in range(1, len(each) + 1)}
    for folder in sorted(folders - {layout.LEDGER, layout.SWEEP}, key=len, reverse=True):
        store.delete(f"{folder}/")


def _delete_root(store: Store) -> None:
    for folder in (PARTIAL, layout.LEDGER, layout.SWEEP):
        store.delete(f"{folder}/")
    if urls.is_local(store.url):
        open_store(urls.parent(store.url)).delete(f"{urls.basename(store.url)}/")
