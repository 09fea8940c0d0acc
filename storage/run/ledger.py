"""Reads the ledger: numbered entries, each created once and never changed."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from ...core.errors import BadInputError, DamagedError
from ..store import Store, unseal, urls
from ..store.folder import PARTIAL
from ..store.transfers import overlapped
from . import layout
from .state import Entry, RunState

# What operating systems and notebooks drop into any folder.
CLUTTER = {".DS_Store", ".ipynb_checkpoints/", "desktop.ini", "lost+found/", "Thumbs.db", f"{PARTIAL}/"}


class Read(NamedTuple):
    entry: Entry
    sha256: str


class Head(NamedTuple):
    next_slot: int
    newest: Read | None
    """The newest entry that is readable. An unreadable one after it still keeps its slot."""

    @property
    def state(self) -> RunState | None:
        return self.newest.entry.state if self.newest else None

    @property
    def unreadable(self) -> range:
        return range(self.newest.entry.slot + 1 if self.newest else 0, self.next_slot)


def read_entry(store: Store, slot: int) -> Read | None:
    """Returns None if the entry is missing, or is damaged in two fetches."""
    path = layout.entry_path(slot)
    for _ in range(2):
        if (data := store.read(path)) is None:
            return None
        try:
            entry = unseal(data, Entry, f"{store.url}/{path}")
        except DamagedError:
            continue
        if entry.slot == slot:
            return Read(entry, hashlib.sha256(data).hexdigest())
    return None


def uploads(store: Store) -> list[str]:
    """The ids of the checkpoint folders, committed or not."""
    return [name[:-1] for name in store.names(layout.CHECKPOINTS) if layout.UPLOAD_NAME.fullmatch(name)]


def unlisted_uploads(store: Store, state: RunState) -> set[str]:
    """A kill leaves these behind, and the next holder deletes them."""
    return set(uploads(store)) - {checkpoint.id for checkpoint in state.stored_checkpoints}


def read_head(store: Store) -> Head:
    """Refuses an incomplete copy, on which a writer would fork the history and delete good checkpoints."""
    # Uploads are listed first. A live writer then cannot have one beyond the slot after the head we see.
    uploaded = uploads(store)
    head = newest_head(store)
    if uploaded and (layout.slot_of(uploaded[-1]) > head.next_slot or not head.next_slot):
        raise _incomplete(store, f"its ledger ends before {layout.checkpoint_folder(uploaded[-1])} was written")
    if uploaded and not head.newest:
        raise DamagedError(f"No entry of {store.url}/{layout.LEDGER} is readable.", "Restore it from a copy.")
    return head


def newest_head(store: Store) -> Head:
    """Reads the ledger alone, which is enough for looking at a run."""
    slots = _slots(store)
    if slots and slots[-1] != len(slots) - 1:
        slots = sorted({*slots, *_slots(store)} & {*range(slots[-1] + 1)})  # a listing can miss a new file
    head = _head_of(store, slots)
    if head.state and head.state.deleted:
        raise BadInputError(f"{store.url} is partly deleted.", f"Finish that with: milepost delete {store.url}")
    if (gap := next((slot for slot, found in enumerate(slots) if slot != found), None)) is not None:
        raise _incomplete(store, f"{layout.entry_path(gap)} is missing, though later entries are there")
    return head


def raw_head(store: Store) -> Head:
    """Takes the ledger as it is, with any gaps, so no training may go on from this head."""
    return _head_of(store, _slots(store))


def _head_of(store: Store, slots: list[int]) -> Head:
    newest = next(filter(None, (read_entry(store, slot) for slot in reversed(slots))), None)
    return Head(slots[-1] + 1 if slots else 0, newest)


def _slots(store: Store) -> list[int]:
    return [int(match[1]) for name in store.names(layout.LEDGER) if (match := layout.ENTRY_NAME.fullmatch(name))]


def _incomplete(store: Store, evidence: str) -> BadInputError:
    return BadInputError(
        f"{store.url} is an incomplete copy of a run: {evidence}.", "Finish copying it. Nothing was changed."
    )


def open_run(store: Store) -> tuple[Head, RunState]:
    head = read_head(store)
    if head.state is None:
        raise no_run(store)
    return head, head.state


def sweep_definitions(store: Store) -> list[str]:
    """Lists their names, oldest first. A place that has any is a sweep, and no run."""
    return list(filter(layout.ENTRY_NAME.fullmatch, store.names(layout.SWEEP)))


def no_run(store: Store) -> BadInputError:
    if sweep_definitions(store):
        return _is_a_sweep(store)
    return BadInputError(
        f"There is no run at {store.url}.", "Check the path, or start one with `milepost train CONFIG`."
    )


def _is_a_sweep(store: Store) -> BadInputError:
    return BadInputError(
        f"{store.url} is a sweep, and not a run.",
        f"Name one of its arms, which `milepost list {store.url}` shows, or go on with `milepost sweep`.",
    )


def require_unused(store: Store) -> None:
    """A new run needs a place of its own. It may hold what a start that was killed early left behind."""
    if urls.is_local_file(store.url):
        raise BadInputError(f"{store.url} is a file.", "Set `run` to a new or empty folder. Nothing was changed.")
    if sweep_definitions(store):
        raise _is_a_sweep(store)
    ours = {f"{layout.LEDGER}/": layout.ENTRY_NAME, f"{layout.HEARTBEATS}/": layout.HEARTBEAT_NAME}
    foreign = [
        name
        for name in store.names()
        if name not in CLUTTER and not (name in ours and all(map(ours[name].fullmatch, store.names(name))))
    ]
    # Another starter may have got in first, and then these are its files.
    if foreign and store.read(layout.entry_path(0)) is None:
        raise BadInputError(
            f"{store.url} is not a run, and holds other files: {', '.join(foreign[:5])}.",
            "Set `run` to a new or empty folder. If this is a copy of a run, finish copying it. Nothing was changed.",
        )


def entries(store: Store, head: Head, first: int = 0) -> Iterator[Read | None]:
    """Every slot in order, with None for those that are unreadable."""
    return overlapped(lambda slot: read_entry(store, slot), range(first, head.next_slot), at_once=8)
