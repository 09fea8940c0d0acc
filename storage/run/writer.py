"""Appends entries to a run's ledger, and deletes the checkpoints that the ledger no longer lists.

A writer only ever tries to create the slot after the last entry that it knows, and the store lets one creator win. So
two processes cannot fork a run: the loser is "fenced", and never writes again. Deleting has no such protection, so a
writer deletes only what no later entry can list, however stale its own view is.
"""

import secrets
import time

from ...core.errors import FencedError, StoreError
from ..store import Store, StoredFile, seal
from . import layout
from .ledger import Head, Read, read_entry, uploads
from .retention import retained_in
from .state import Checkpoint, Entry, Kind, RunState

# Entries of these kinds are progress. A scheduled run that goes long without one is reported as stalled.
_PROGRESS_KINDS = ("amend", "commit", "evaluation", "rollback")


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
        if kind in ("amend", "rollback"):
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

    def sweep(self) -> None:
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
