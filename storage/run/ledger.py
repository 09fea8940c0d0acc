"""Reads a run's ledger: numbered entries, each created once and never changed.

Every entry holds the run's whole state, so opening a run means listing the entries and reading the newest. An entry's
number is called its slot. A damaged entry is passed over, but keeps its slot. A gap in the slots is refused, because it
means an unfinished copy of the run, and writing to that would fork the history.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from ...core.errors import BadInputError, DamagedError
from ..store import Store, unseal, urls
from ..store.folder import PARTIAL
from ..store.store import FETCH_ATTEMPTS
from ..store.transfers import SMALL_FILES_AT_ONCE, overlapped
from . import layout
from .state import Entry, RunState

# What operating systems and notebooks drop into any folder.
CLUTTER = {".DS_Store", ".ipynb_checkpoints/", "desktop.ini", "lost+found/", "Thumbs.db", f"{PARTIAL}/"}

# An error names this many of the files that are in the way, which is enough to recognise the folder.
_FOREIGN_NAMES_SHOWN = 5


class Read(NamedTuple):
    """An entry, with the hash of its stored bytes."""

    entry: Entry
    sha256: str


class Head(NamedTuple):
    """The end of the ledger."""

    next_slot: int
    newest: Read | None
    """The newest entry that is readable. An unreadable one after it still keeps its slot."""

    @property
    def state(self) -> RunState | None:
        return self.newest.entry.state if self.newest else None

    @property
    def unreadable(self) -> range:
        """The slots after the newest readable entry."""
        first = self.newest.entry.slot + 1 if self.newest else 0
        return range(first, self.next_slot)


def read_entry(store: Store, slot: int) -> Read | None:
    """Returns None if the entry is missing, or is damaged in two fetches."""
    path = layout.entry_path(slot)
    for _ in range(FETCH_ATTEMPTS):
        data = store.read(path)
        if data is None:
            return None
        try:
            entry = unseal(data, Entry, f"{store.url}/{path}")
        except DamagedError:
            continue
        if entry.slot == slot:
            return Read(entry, hashlib.sha256(data).hexdigest())
    return None


def uploads(store: Store) -> list[str]:
    """Lists the ids of the checkpoint folders, committed or not, in the order of their slots."""
    return [name.removesuffix("/") for name in store.names(layout.CHECKPOINTS) if layout.UPLOAD_NAME.fullmatch(name)]


def unlisted_uploads(store: Store, state: RunState) -> set[str]:
    """Returns the checkpoint folders that `state` lacks. A kill leaves these, and the next holder deletes them."""
    return set(uploads(store)) - {checkpoint.id for checkpoint in state.stored_checkpoints}


def read_head(store: Store) -> Head:
    """Reads the head, and checks it against the checkpoint folders. Use this before writing to a run.

    It refuses an incomplete copy, on which a writer would fork the history and delete good checkpoints.
    """
    # Uploads are listed first. A live writer then cannot have one beyond the slot after the head we see.
    uploaded = uploads(store)
    head = newest_head(store)
    if not uploaded:
        return head
    if head.next_slot == 0 or layout.slot_of(uploaded[-1]) > head.next_slot:
        raise _incomplete(store, f"its ledger ends before {layout.checkpoint_folder(uploaded[-1])} was written")
    if not head.newest:
        raise DamagedError(f"No entry of {store.url}/{layout.LEDGER} is readable.", "Restore it from a copy.")
    return head


def newest_head(store: Store) -> Head:
    """Reads the head from the ledger alone, which is enough for looking at a run."""
    slots = _list_slots(store)
    if slots and slots[-1] != len(slots) - 1:
        # A listing can miss a file that was created while it ran, so a second one may fill the gap.
        last = slots[-1]
        listed_twice = set(slots) | set(_list_slots(store))
        slots = sorted(slot for slot in listed_twice if slot <= last)
    head = _head_of(store, slots)
    if head.state and head.state.deleted:
        raise BadInputError(f"{store.url} is partly deleted.", f"Finish that with: milepost delete {store.url}")
    for expected, slot in enumerate(slots):
        if slot != expected:
            raise _incomplete(store, f"{layout.entry_path(expected)} is missing, though later entries are there")
    return head


def raw_head(store: Store) -> Head:
    """Reads the head without any check for gaps, so no training may go on from it."""
    return _head_of(store, _list_slots(store))


def _head_of(store: Store, slots: list[int]) -> Head:
    next_slot = slots[-1] + 1 if slots else 0
    for slot in reversed(slots):
        read = read_entry(store, slot)
        if read:
            return Head(next_slot, read)
    return Head(next_slot, None)


def _list_slots(store: Store) -> list[int]:
    matches = [layout.ENTRY_NAME.fullmatch(name) for name in store.names(layout.LEDGER)]
    return [int(match[1]) for match in matches if match]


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
    """Lists the names of a sweep's stored definitions, oldest first. A place that has any is a sweep, not a run."""
    return [name for name in store.names(layout.SWEEP) if layout.ENTRY_NAME.fullmatch(name)]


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
    """Refuses to start a new run in a place that holds anything but the leftovers of a start that was killed early."""
    if urls.is_local_file(store.url):
        raise BadInputError(f"{store.url} is a file.", "Set `run` to a new or empty folder. Nothing was changed.")
    if sweep_definitions(store):
        raise _is_a_sweep(store)
    foreign = [name for name in store.names() if name not in CLUTTER and not _is_left_by_a_start(store, name)]
    # Another process may have started the run first, and then these are its files.
    if foreign and store.read(layout.entry_path(0)) is None:
        shown = ", ".join(foreign[:_FOREIGN_NAMES_SHOWN])
        raise BadInputError(
            f"{store.url} is not a run, and holds other files: {shown}.",
            "Set `run` to a new or empty folder. If this is a copy of a run, finish copying it. Nothing was changed.",
        )


def _is_left_by_a_start(store: Store, name: str) -> bool:
    patterns = {f"{layout.LEDGER}/": layout.ENTRY_NAME, f"{layout.HEARTBEATS}/": layout.HEARTBEAT_NAME}
    if name not in patterns:
        return False
    return all(patterns[name].fullmatch(file) for file in store.names(name))


def entries(store: Store, head: Head, first: int = 0) -> Iterator[Read | None]:
    """Yields the entry in every slot from `first` on, with None for those that are unreadable."""
    return overlapped(lambda slot: read_entry(store, slot), range(first, head.next_slot), SMALL_FILES_AT_ONCE)
