"""The committed chunks of a run that this process is training.

Reporters need the whole history at each commit, and reading the ledger each time would be slow. So it is read once,
and the session's events add the rest. Following each checkpoint's parent leaves out what a rollback dropped.
"""

import threading

from ..storage.run import history
from ..storage.run.ledger import open_run
from ..storage.run.state import Checkpoint
from ..storage.store import Store
from .events import Committed, Evaluated, Event


class CheckpointHistory:
    """A subscriber. Events arrive on one thread while reporters call `chunks` on theirs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._from_events: dict[str, Checkpoint] = {}
        self._latest: Checkpoint | None = None
        self._from_ledger: dict[str, Checkpoint] | None = None
        self._ledger_lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Committed | Evaluated):
            self._from_events[event.checkpoint.id] = event.checkpoint
        if isinstance(event, Committed):
            self._latest = event.checkpoint

    def chunks(self) -> list[Checkpoint]:
        """Lists them oldest first. The first call may take long, so it belongs on a background thread."""
        with self._ledger_lock:
            if self._from_ledger is None:
                head, _ = open_run(self.store)
                self._from_ledger = {chunk.id: chunk for chunk in history.lineage(self.store, head)}
        latest = self._latest  # It is read before the copy below, which is then sure to hold it.
        checkpoints = self._from_ledger | self._from_events.copy()
        checkpoint_id = latest.id if latest else max(self._from_ledger, default=None)
        newest_first = []
        while checkpoint_id:
            checkpoint = checkpoints[checkpoint_id]
            newest_first.append(checkpoint)
            checkpoint_id = checkpoint.parent
        return newest_first[::-1]
