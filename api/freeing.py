"""Frees storage. The ledger lets go of files before they are deleted, so a kill leaves only work to finish."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..core.config.loading import nest
from ..core.errors import BadInputError, DamagedError
from ..core.records import Record
from ..storage.run import control, layout
from ..storage.run.checkpoints import check_intact
from ..storage.run.contents import Sizes, is_lent, own_files, pruned, spare_files
from ..storage.run.ledger import Head, no_run, raw_head
from ..storage.run.state import RunState
from ..storage.run.writer import Writer
from ..storage.store import Store, open_store, urls
from ..storage.store.folder import PARTIAL
from ..storage.store.transfers import overlapped
from ..tasks.setup.target import open_target, run_of
from .training import Path

_IN_USE = "Stop it first, with `milepost pause --wait`. Nothing was deleted."
_KINDS = {layout.CHECKPOINTS: "checkpoints", layout.DATA: "data", layout.METRICS: "metrics", layout.LEDGER: "ledger"}


class Removal(Record):
    run: str
    done: bool = False
    """This is false where it only shows what would go."""
    files: int
    bytes: int
    bytes_by_kind: dict[str, int]
    dropped_steps: tuple[int, ...]
    """The checkpoints of these steps go."""
    kept_steps: tuple[int, ...]
    other_files: int
    """This many files in its folder stay, since Milepost did not write them or other runs may use them."""


Confirm = bool | Callable[[Removal], bool]


def prune(
    run: Path, overrides: Mapping[str, Any] | None = None, *, for_export: bool = False, yes: Confirm = False
) -> Removal:
    """Deletes the checkpoints that `keep` lets go, with `overrides` such as {"keep.last": 2}, and unused tokens.

    `for_export` leaves a complete run only what exporting needs. Nothing goes unless `yes` is true, or is a
    function that returns true for what would go.
    """
    from ..tasks.session.claim import holding, require_free

    if others := sorted(set(nest(overrides or {})) - {"keep"}):
        raise BadInputError(f"prune changes only `keep`, not `{others[0]}`.", "Try: --set keep.last=2")
    target = open_target(os.fspath(run), overrides or {})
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
    state = before.replace(config=before.config.model_copy(update={"keep": target.config.keep}))
    state = pruned(control.with_pause(store, head, state), for_export=for_export)
    files = own_files(sizes := store.sizes(), state, lent=is_lent(store))
    spare = spare_files(store, files, state, head.next_slot)
    removal = _removal(store, spare, before, state, len(sizes) - len(files))
    if not _agreed(yes, removal):
        return removal
    if spare or state != before or before.claim:
        _require_intact(store, state, removal)
        with holding(store, head, state.config, state) as hold:
            # An upload may go once neither of the two newest entries lists it.
            hold.writer.append("discard", hold.writer.state, f"Pruned{' for export' * state.reduced}.")
            hold.writer.sweep()
            spare = own_files(spare, state, lent=is_lent(store))  # A person may have taken long to agree.
            for folder in ("datasets", "pieces", "shards"):  # No manifest may outlive its shards.
                _delete(store, (path for path in spare if path.startswith(f"{layout.DATA}/{folder}/")))
            _delete(store, (path for path in spare if not path.startswith(f"{layout.DATA}/")))
            _delete_folders(store, spare)
    return removal.replace(done=True)


def _require_intact(store: Store, state: RunState, removal: Removal) -> None:
    """The checkpoints that go may be all that a damaged one could fall back on."""
    if state.latest and (removal.dropped_steps or state.reduced):
        check_intact(store, state.latest, with_optimizer=not state.reduced)


def delete(run: Path, *, yes: Confirm = False) -> Removal:
    """Deletes a run, also a damaged one. Nothing goes unless `yes` is true, or returns true for what would go."""
    from ..tasks.session.claim import require_free

    head = raw_head(store := run_of(os.fspath(run)))
    if not (state := head.state):
        return _finish_deleting(store, head, yes)
    require_free(store, head, remedy=_IN_USE)
    files = own_files(sizes := store.sizes(), state, lent=is_lent(store))
    removal = _removal(store, files, state, state.replace(checkpoints=()), len(sizes) - len(files))
    if not _agreed(yes, removal):
        return removal
    store.patience, last = state.config.chunk.outage_minutes * 60, layout.entry_path(head.next_slot - state.deleted)
    if not state.deleted:  # This entry fences any other writer, and is the last file to go.
        Writer(store, head).append("discard", state.replace(deleted=True, claim=None, checkpoints=()), "Deleted.")
    files = own_files(store.sizes(), state, lent=is_lent(store))  # A person may have taken long to agree.
    _delete(store, (path for path in files if not path.startswith(f"{layout.LEDGER}/")))
    _delete(store, (path for path in files if path.startswith(f"{layout.LEDGER}/") and path != last))
    _delete_folders(store, [*files, *(f"{folder}/" for folder in _empty_folders(store))])
    store.delete(last)
    _delete_root(store)
    return removal.replace(done=True)


def _finish_deleting(store: Store, head: Head, yes: Confirm) -> Removal:
    """A kill after the last file leaves empty folders."""
    if head.next_slot:
        raise DamagedError(f"No entry of {store.url}/{layout.LEDGER} is readable.", "Delete its files by hand.")
    if f"{layout.LEDGER}/" not in store.names() or store.names(layout.LEDGER):
        raise no_run(store)
    removal = Removal(run=store.url, files=0, bytes=0, bytes_by_kind={}, dropped_steps=(), kept_steps=(), other_files=0)
    if done := _agreed(yes, removal):
        _delete_root(store)
    return removal.replace(done=done)


def _removal(store: Store, files: Sizes, before: RunState, after: RunState, other_files: int) -> Removal:
    by_kind: dict[str, int] = {}
    for path, size in files.items():
        kind = _KINDS.get(path.partition("/")[0], "other")
        by_kind[kind] = by_kind.get(kind, 0) + size
    return Removal(
        run=store.url,
        files=len(files),
        bytes=sum(files.values()),
        bytes_by_kind=by_kind,
        dropped_steps=tuple(each.step for each in before.checkpoints if each not in after.checkpoints),
        kept_steps=tuple(each.step for each in after.checkpoints),
        other_files=other_files,
    )


def _agreed(yes: Confirm, removal: Removal) -> bool:
    return yes(removal) if callable(yes) else yes


def _delete(store: Store, paths: Iterable[str]) -> None:
    for _ in overlapped(store.delete, paths, at_once=8):
        pass


def _empty_folders(store: Store) -> list[str]:
    """Lists the folders in a run's own that a kill may have left without a file."""
    if not urls.is_local(store.url):
        return []
    found = (folder for name in layout.FOLDERS for folder, _, _ in os.walk(f"{store.url}/{name}"))
    return [os.path.relpath(folder, store.url) for folder in found]


def _delete_folders(store: Store, paths: Iterable[str]) -> None:
    """Deletes the folders above `paths`, the deepest first. One that still holds anything stays."""
    parts = (path.split("/")[:-1] for path in paths)
    folders = {"/".join(each[:depth]) for each in parts for depth in range(1, len(each) + 1)} - {layout.LEDGER}
    for folder in sorted(folders, key=len, reverse=True):
        store.delete(f"{folder}/")


def _delete_root(store: Store) -> None:
    store.delete(f"{PARTIAL}/")
    store.delete(f"{layout.LEDGER}/")
    if urls.is_local(store.url):
        open_store(urls.parent(store.url)).delete(f"{urls.basename(store.url)}/")
