"""A run's ledger: numbered entries, each created once and never changed.

Every entry holds the run's whole state, so opening a run means listing the entries and reading the newest. An entry's
number is called its slot. A damaged entry is passed over, but keeps its slot. A gap in the slots is refused, because it
means an unfinished copy of the run. For the history of a long run, `notable_entries` skips the entries that a later one
repeats.

A `Writer` only ever tries to create the slot after the last entry that it knows, and the store lets one creator win. So
two processes cannot fork a run: the loser is "fenced", and never writes again. Deleting has no such protection, so a
writer deletes only what no later entry can list, however stale its own view is.
"""

import hashlib
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.errors import BadInputError, DamagedError, FencedError, StoreError
from ..store import Store, StoredFile, seal, unseal, urls
from ..store.folder import PARTIAL
from ..store.store import FETCH_ATTEMPTS
from ..store.transfers import SMALL_FILES_AT_ONCE, overlapped
from . import layout
from .formats import upgrade_entry
from .retention import retained_in
from .state import Checkpoint, Entry, Kind, RunState

# What operating systems and notebooks drop into any folder.
CLUTTER = {".DS_Store", ".ipynb_checkpoints/", "desktop.ini", "lost+found/", "Thumbs.db", f"{PARTIAL}/"}

# An error names this many of the files that are in the way, which is enough to recognise the folder.
_FOREIGN_NAMES_SHOWN = 5
# A range of slots is short if the ledger up to its end is this many times as long.
_SHORT_RANGE_RATIO = 10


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
            entry = unseal(data, Entry, f"{store.url}/{path}", upgrade_entry)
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
    head = read_ledger_head(store)
    if not uploaded:
        return head
    if head.next_slot == 0 or layout.slot_of(uploaded[-1]) > head.next_slot:
        raise _incomplete(store, f"its ledger ends before {layout.checkpoint_folder(uploaded[-1])} was written")
    if not head.newest:
        raise DamagedError(f"No entry of {store.url}/{layout.LEDGER} is readable.", "Restore it from a copy.")
    return head


def read_ledger_head(store: Store) -> Head:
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


def read_unchecked_head(store: Store) -> Head:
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


def definition_names(store: Store, folder: str) -> list[str]:
    """Lists the stored definitions of a sweep or of stages, oldest first. A place that has any is not one run."""
    return [name for name in store.names(folder) if layout.ENTRY_NAME.fullmatch(name)]


def is_sweep(store: Store) -> bool:
    return bool(definition_names(store, layout.SWEEP))


def has_stages(store: Store) -> bool:
    return bool(definition_names(store, layout.STAGES))


def no_run(store: Store) -> BadInputError:
    if refusal := _holds_several_runs(store):
        return refusal
    names = store.names()
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        return BadInputError(
            f"There is no run at {store.url}, but a model in Hugging Face's format.",
            "Name the run that it was exported from, or load it in transformers. `init_from` starts a run from it.",
        )
    return BadInputError(
        f"There is no run at {store.url}.", "Check the path, or start one with `milepost train CONFIG`."
    )


def _holds_several_runs(store: Store) -> BadInputError | None:
    if is_sweep(store):
        return BadInputError(
            f"{store.url} is a sweep, and not a run.",
            f"Name one of its arms, which `milepost list {store.url}` shows, or go on with `milepost sweep`.",
        )
    if has_stages(store):
        return BadInputError(
            f"{store.url} has stages, and this is for one run.",
            f"Name a stage, as {store.url}/NAME. `milepost status {store.url}` lists them.",
        )
    return None


def require_unused(store: Store) -> None:
    """Refuses to start a new run in a place that holds anything but the leftovers of a start that was killed early."""
    if urls.is_local_file(store.url):
        raise BadInputError(f"{store.url} is a file.", "Set `run` to a new or empty folder. Nothing was changed.")
    if refusal := _holds_several_runs(store):
        raise refusal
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


def notable_entries(store: Store, head: Head, slots: range) -> Iterator[Read]:
    """Yields the entries in `slots`. Any that is left out is a plain commit or evaluation, which the next one shows."""
    if not (head.state and slots):
        return
    previous: Entry | None = None
    first_unread = slots.start
    for sample in read_slots(store, _slots_to_sample(store, slots, head.state.config.keep.last)):
        if not previous or not _shows_all_since(sample.entry, previous):
            yield from read_slots(store, range(first_unread, sample.entry.slot))
        yield sample
        previous = sample.entry
        first_unread = previous.slot + 1
    yield from read_slots(store, range(first_unread, slots.stop))


def _slots_to_sample(store: Store, slots: range, every_commits: int) -> list[int]:
    """Returns the first and the last slot, and the one just before every so many commits."""
    sampled = {slots[0], slots[-1]}
    if len(slots) < slots.stop // _SHORT_RANGE_RATIO:
        # Listing all the run's commits would take longer than it saves, so every slot is taken to be one.
        return sorted(sampled.union(slots[::every_commits]))
    # Each commit has a metrics file that is named after its checkpoint, so one listing finds them all.
    ids = [name.removesuffix(".json") for name in store.names(layout.METRICS)]
    commits = [layout.slot_of(each) for each in ids if layout.UPLOAD_NAME.fullmatch(f"{each}/")]
    sampled.update(commit - 1 for commit in commits[::every_commits])
    return sorted(slot for slot in sampled if slot in slots)


def read_slots(store: Store, slots: Sequence[int]) -> Iterator[Read]:
    """Yields the entries in these slots that are readable."""
    if not slots:
        return
    for read in overlapped(lambda slot: read_entry(store, slot), slots, SMALL_FILES_AT_ONCE):
        if read:
            yield read


def _shows_all_since(entry: Entry, earlier: Entry) -> bool:
    """Says whether each slot between the two is accounted for by a commit or an evaluation that `entry` lists."""
    if entry.writer != earlier.writer or entry.state.machine != earlier.state.machine:
        return False
    awaiting = {kept.id for kept in earlier.state.checkpoints if kept.awaits_evaluation}
    committed = {kept.id for kept in entry.state.checkpoints if layout.slot_of(kept.id) > earlier.slot}
    evaluated = [kept for kept in entry.state.checkpoints if kept.evaluation and kept.id in committed | awaiting]
    explained_slots = len(committed) + len(evaluated)
    if entry.kind not in ("commit", "evaluation"):
        explained_slots += 1  # The slot of `entry` itself is in neither count.
    return entry.slot - earlier.slot == explained_slots


# Entries of these kinds are progress. A scheduled run that goes long without one is reported as stalled.
_PROGRESS_KINDS = ("amend", "commit", "evaluation", "rollback", "export")


def _only_moves_its_end(before: RunState, after: RunState) -> bool:
    """A run that shortens itself has dealt with none of its troubles, so they must not be alerted again."""
    if not (before.plan and after.plan) or before.config != after.config:
        return False
    return before.plan.shortening != after.plan.shortening and before.plan.corpus == after.plan.corpus


class Writer:
    """One process's handle for appending to a ledger, starting from `head`."""

    def __init__(self, store: Store, head: Head) -> None:
        self.store = store
        self.token = secrets.token_hex(16)
        self._next_slot = head.next_slot
        self._newest = head.newest
        self._second_newest: Read | None = None
        self._in_doubt = False
        """True while an entry is being created. It stays true if that fails, for the entry may or may not exist."""
        self._has_committed = False
        self.first_entry: StoredFile | None = None
        """The first entry that this writer made, which is its claim if it has one."""

    @property
    def entry(self) -> Entry:
        assert self._newest
        return self._newest.entry

    @property
    def state(self) -> RunState:
        return self.entry.state

    @property
    def next_slot(self) -> int:
        return self._next_slot

    @property
    def can_write(self) -> bool:
        """False once the writer is fenced, or does not know whether its last entry landed."""
        return not self._in_doubt

    def append(self, kind: Kind, state: RunState, note: str = "", checkpoint: Checkpoint | None = None) -> None:
        """Creates the next entry. Raises FencedError if another process has taken its slot."""
        if self._in_doubt:
            raise self.fenced()
        newest = self._newest
        # An unmounted or deleted run looks like an empty folder, in which every slot is free.
        if newest and self.store.age(layout.entry_path(newest.entry.slot)) is None:
            raise StoreError(f"The ledger of {self.store.url} has vanished.", "Check that it is mounted.")
        was_preparing = newest is not None and not newest.entry.state.plan
        has_prepared = was_preparing and kind in ("plan", "release") and state.phase != "failed"
        if kind in _PROGRESS_KINDS or has_prepared:
            state = state.replace(advanced_slot=self._next_slot)
        if kind == "rollback" or (kind == "amend" and not (newest and _only_moves_its_end(newest.entry.state, state))):
            state = state.replace(revised_slot=self._next_slot)
        entry = Entry(
            slot=self._next_slot,
            kind=kind,
            writer=self.token,
            time=time.time(),
            previous_slot=newest.entry.slot if newest else None,
            previous_sha256=newest.sha256 if newest else None,
            note=note,
            checkpoint=checkpoint,
            state=state.replace(checkpoints=retained_in(state)),
        )
        path = layout.entry_path(entry.slot)
        data = seal(entry)
        self._in_doubt = True
        # The entry holds our random token, so the same bytes can only be our own.
        if self.store.create(path, data) != data:
            raise self.fenced()
        stored = StoredFile.of(path, data)
        self._second_newest = newest
        self._newest = Read(entry, stored.sha256)
        if self.first_entry is None:
            self.first_entry = stored
        self._next_slot += 1
        self._in_doubt = False

    def new_checkpoint_id(self) -> str:
        """Returns an id for an upload that the very next entry will commit."""
        return f"{self._next_slot:012}-{secrets.token_hex(6)}"

    def commit(self, checkpoint: Checkpoint, state: RunState, note: str = "") -> None:
        """Appends the entry that makes an uploaded checkpoint count."""
        if layout.slot_of(checkpoint.id) != self._next_slot:
            raise RuntimeError(f"{checkpoint.id} has missed its slot, so its files may have been deleted")
        state = state.replace(checkpoints=(*state.checkpoints, checkpoint), fallback=None)
        state = state.replace(faults=0, machine_faults=0, unclean_stops=0)
        self.append("commit", state, note, checkpoint)
        self._has_committed = True

    def is_fenced(self, store: Store) -> bool:
        """Says whether another process has taken the next slot. Another thread may call it during `append`."""
        read = read_entry(store, self._next_slot)
        return read is not None and read.entry.writer != self.token

    def fenced(self) -> FencedError:
        return FencedError(
            f"Another process has taken over {self.store.url}.", "This one has stopped, and the run goes on there."
        )

    def delete_unlisted_uploads(self) -> None:
        """Deletes uploads whose slot is filled and which neither of the two newest entries lists.

        No later entry can list them either, so this is safe however stale this writer has become.
        """
        if self._in_doubt or not (self._newest and self._second_newest):
            return
        checkpoints = self._newest.entry.state.stored_checkpoints + self._second_newest.entry.state.stored_checkpoints
        listed = {checkpoint.id for checkpoint in checkpoints}
        for upload in uploads(self.store):
            slot = layout.slot_of(upload)
            if upload in listed or slot >= self._next_slot:
                continue
            read = read_entry(self.store, slot)
            if read:
                was_committed = read.entry.checkpoint is not None and read.entry.checkpoint.id == upload
                self._delete(upload, with_metrics=not was_committed)  # Committed metrics outlive their checkpoint.
            elif self._has_committed:
                # Its entry is damaged. Until we had a commit of our own, it may have been the only good checkpoint.
                self._delete(upload, with_metrics=False)

    def abandon(self, upload: str) -> None:
        """Deletes our own upload, if another's entry has taken its slot."""
        read = read_entry(self.store, layout.slot_of(upload))
        if read and read.entry.writer != self.token:
            self._delete(upload, with_metrics=True)

    def _delete(self, upload: str, *, with_metrics: bool) -> None:
        # The folder goes last, since it is how the next sweep finds what a kill left.
        if with_metrics:
            self.store.delete(layout.metrics_path(upload))
        folder = layout.checkpoint_folder(upload)
        for name in self.store.names(folder):
            if layout.CHECKPOINT_FILE_NAME.fullmatch(name):
                self.store.delete(f"{folder}/{name}")
        self.store.delete(f"{folder}/")
