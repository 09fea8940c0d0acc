"""Appends to the ledger, and deletes what the ledger has let go of."""

import hashlib
import secrets
import time

from ...core.errors import FencedError, StoreError
from ..store import Store, StoredFile, seal
from . import layout, ledger
from .ledger import Head, Read
from .retention import retained_in
from .state import Checkpoint, Entry, Kind, RunState

_ADVANCES = ("amend", "commit", "evaluation", "rollback")


class Writer:
    """Only ever writes the slot after its own last entry. If that slot is another's, it is fenced for good."""

    def __init__(self, store: Store, head: Head) -> None:
        self.store = store
        self.token = secrets.token_hex(16)
        self._next_slot = head.next_slot
        self._newest = head.newest
        self._before: Read | None = None
        self._in_doubt = False
        self._has_committed = False
        self.first_entry: StoredFile | None = None
        """This is the first entry that this writer made, which is its claim if it has one."""

    @property
    def entry(self) -> Entry:
        assert self._newest
        return self._newest.entry

    @property
    def state(self) -> RunState:
        return self.entry.state

    @property
    def can_write(self) -> bool:
        """This is false once the writer is fenced, or does not know whether its last entry landed."""
        return not self._in_doubt

    def append(self, kind: Kind, state: RunState, note: str = "", checkpoint: Checkpoint | None = None) -> None:
        if self._in_doubt:
            raise self.fenced()
        newest = self._newest
        # An unmounted or deleted run looks like an empty folder, in which every slot is free.
        if newest and self.store.age(layout.entry_path(newest.entry.slot)) is None:
            raise StoreError(f"The ledger of {self.store.url} has vanished.", "Check that it is mounted.")
        has_prepared = (
            newest and not newest.entry.state.plan and kind in ("plan", "release") and state.phase != "failed"
        )
        if kind in _ADVANCES or has_prepared:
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
        data = seal(entry)
        self._in_doubt = True
        # The entry holds our random token, so the same bytes can only be our own.
        if self.store.create(layout.entry_path(entry.slot), data) != data:
            raise self.fenced()
        self._before, self._newest = newest, Read(entry, hashlib.sha256(data).hexdigest())
        self.first_entry = self.first_entry or StoredFile.of(layout.entry_path(entry.slot), data)
        self._next_slot += 1
        self._in_doubt = False

    def new_checkpoint_id(self) -> str:
        return f"{self._next_slot:012}-{secrets.token_hex(6)}"

    def commit(self, checkpoint: Checkpoint, state: RunState, note: str = "") -> None:
        if layout.slot_of(checkpoint.id) != self._next_slot:
            raise RuntimeError(f"{checkpoint.id} has missed its slot, so its files may have been deleted")
        state = state.replace(checkpoints=(*state.checkpoints, checkpoint), fallback=None)
        state = state.replace(faults=0, machine_faults=0, unclean_stops=0)
        self.append("commit", state, note, checkpoint)
        self._has_committed = True

    def is_fenced(self, store: Store) -> bool:
        """Safe to call from another thread while an entry is being appended."""
        read = ledger.read_entry(store, self._next_slot)
        return read is not None and read.entry.writer != self.token

    def fenced(self) -> FencedError:
        return FencedError(
            f"Another process has taken over {self.store.url}.", "This one has stopped, and the run goes on there."
        )

    def sweep(self) -> None:
        """Deletes uploads whose slot is filled and which neither of the two newest entries lists.

        No later entry can list them either, so this is safe however stale this writer has become.
        """
        if self._in_doubt or not (self._newest and self._before):
            return
        states = self._newest.entry.state, self._before.entry.state
        listed = {kept.id for state in states for kept in state.stored_checkpoints}
        for upload in ledger.uploads(self.store):
            if upload in listed or (slot := layout.slot_of(upload)) >= self._next_slot:
                continue
            read = ledger.read_entry(self.store, slot)
            if read is None and not self._has_committed:
                continue  # behind a damaged entry, it may be the only good checkpoint left
            committed = read is None or (read.entry.checkpoint and read.entry.checkpoint.id == upload)
            self._delete(upload, with_metrics=not committed)

    def abandon(self, upload: str) -> None:
        """Deletes our own upload, if another's entry has taken its slot."""
        read = ledger.read_entry(self.store, layout.slot_of(upload))
        if read and read.entry.writer != self.token:
            self._delete(upload, with_metrics=True)

    def _delete(self, upload: str, *, with_metrics: bool) -> None:
        # The folder goes last, since it is how the next sweep finds what a kill left.
        if with_metrics:
            self.store.delete(layout.metrics_path(upload))
        folder = layout.checkpoint_folder(upload)
        for name in filter(layout.CHECKPOINT_FILE_NAME.fullmatch, self.store.names(folder)):
            self.store.delete(f"{folder}/{name}")
        self.store.delete(f"{folder}/")
