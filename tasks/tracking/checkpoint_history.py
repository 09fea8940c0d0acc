"""The committed chunks of a run that this process is training."""

import threading

from ...storage.run import history
from ...storage.run.ledger import open_run
from ...storage.run.state import Checkpoint
from ...storage.store import Store
from .events import Committed, Evaluated, Event


class CheckpointHistory:
    """Reads the ledger once, then follows events. Going by parents leaves out what a rollback dropped."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._heard: dict[str, Checkpoint] = {}
        self._latest: Checkpoint | None = None
        self._known: dict[str, Checkpoint] | None = None
        self._reading = threading.Lock()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Committed | Evaluated):
            self._heard[event.checkpoint.id] = event.checkpoint
        if isinstance(event, Committed):
            self._latest = event.checkpoint

    def chunks(self) -> list[Checkpoint]:
        """Lists them oldest first. The first call may take long, so it belongs on a background thread."""
        with self._reading:
            if self._known is None:
                self._known = {chunk.id: chunk for chunk in history.lineage(self.store, open_run(self.store)[0])}
        latest = self._latest
        known = self._known | self._heard.copy()
        chain, wanted = [], latest.id if latest else max(self._known, default=None)
        while wanted:
            chain.append(known[wanted])
            wanted = chain[-1].parent
        return chain[::-1]
