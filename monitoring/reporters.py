"""What every reporter needs: a thread of its own, and the history of the run.

Training must not wait for Prefect, a logger or a webhook, nor fail with one. So the training thread only sets a flag,
and the reporter catches up from wherever it is. There is no queue of events, so nothing piles up during an outage.

Reading the ledger at each commit would be slow, so it is read once, and the session's events add the rest. Following
each checkpoint's parent leaves out what a rollback dropped.
"""

import contextvars
import logging
import threading
from collections.abc import Callable

from ..storage.run import history
from ..storage.run.ledger import open_run
from ..storage.run.state import Checkpoint
from ..storage.store import Store
from .events import Committed, Evaluated, Event, WentBack

log = logging.getLogger(__name__)

_JOIN_SECONDS_WHILE_FAILING = 2
"""A reporter whose last call failed will probably fail again, so the end of a session hardly waits for it."""


class BackgroundReporter:
    """Calls `work` whenever it is woken, and after each `idle_seconds`. Wake-ups that come meanwhile count as one.

    So `work` must catch up from wherever it is, which also makes a failed call harmless. `then` is called at the end.
    """

    def __init__(
        self, name: str, work: Callable[[], None], idle_seconds: float, then: Callable[[], None] | None = None
    ) -> None:
        self._name = name
        self._work = work
        self._idle_seconds = idle_seconds
        self._then = then
        self._ending = False
        self._failing = False
        self._woken = threading.Event()
        self._woken.set()
        # Prefect's settings and the flow run travel in the context.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._run], daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def end(self) -> None:
        """Asks for one last call."""
        self._ending = True
        self.wake()

    def join(self, seconds: float) -> None:
        if self._failing:
            seconds = min(seconds, _JOIN_SECONDS_WHILE_FAILING)
        self._thread.join(max(0, seconds))

    def _run(self) -> None:
        last = False
        while not last:
            self._woken.wait(self._idle_seconds)
            self._woken.clear()
            last = self._ending  # It is read before the work, so that one whole call comes after `end`.
            self._attempt(self._work)
        if self._then:
            self._attempt(self._then)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._failing = False
        except Exception as error:
            if not self._failing:
                log.warning("%s is not up to date, and training goes on. %s", self._name, str(error) or repr(error))
            self._failing = True


class CheckpointHistory:
    """A subscriber. Events arrive on one thread while reporters call `chunks` on theirs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._from_events: dict[str, Checkpoint] = {}
        self._latest_id: str | None = None
        """It is None until an event has told of one, and empty if the run has no checkpoint."""
        self._from_ledger: dict[str, Checkpoint] | None = None
        self._ledger_lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Committed | Evaluated):
            self._from_events[event.checkpoint.id] = event.checkpoint
        if isinstance(event, Committed):
            self._latest_id = event.checkpoint.id
        if isinstance(event, WentBack):
            self._latest_id = event.latest.id if event.latest else ""

    def chunks(self) -> list[Checkpoint]:
        """Lists them oldest first. The first call may take long, so it belongs on a background thread."""
        with self._ledger_lock:
            if self._from_ledger is None:
                head, _ = open_run(self.store)
                self._from_ledger = {chunk.id: chunk for chunk in history.lineage(self.store, head)}
        latest_id = self._latest_id  # It is read before the copy below, which is then sure to hold it.
        checkpoints = self._from_ledger | self._from_events.copy()
        checkpoint_id = max(self._from_ledger, default=None) if latest_id is None else latest_id
        newest_first = []
        while checkpoint_id:
            checkpoint = checkpoints[checkpoint_id]
            newest_first.append(checkpoint)
            checkpoint_id = checkpoint.parent
        return newest_first[::-1]
