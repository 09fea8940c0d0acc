"""An upload that goes on behind training."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ...core.errors import MilepostError, TrainerError
from ...storage.run.checkpoints import Saved
from .loop import Snapshot


class Overlap:
    """Does the work that follows a snapshot on one thread, in order.

    The snapshot's id is tied to the ledger's next slot, so until `end` only this thread may append an entry.
    """

    def __init__(self, snapshot: Snapshot, started: float) -> None:
        self.snapshot, self.started = snapshot, started
        self.failure: BaseException | None = None
        self._uploaded: Future[Saved] = Future()
        self._thread = ThreadPoolExecutor(1, "milepost-upload")

    def deliver(self, result: Saved | MilepostError) -> None:
        """Takes what the trainer reports when its upload has ended."""
        self._uploaded.set_exception(result) if isinstance(result, MilepostError) else self._uploaded.set_result(result)

    def wait_for_upload(self) -> Saved:
        return self._uploaded.result()

    def then(self, work: Callable[[], object]) -> None:
        """Queues `work`, which is left out if any before it has failed."""

        def attempt() -> None:
            try:
                if not self.failure:
                    work()
            except BaseException as error:  # It is raised on the session's own thread.
                self.failure = error

        # Prefect's settings and the flow run travel in the context.
        self._thread.submit(contextvars.copy_context().run, attempt)

    def end(self) -> BaseException | None:
        """Waits for the queued work, and returns its failure. The trainer has reported by now, or it never will."""
        if cut_short := not self._uploaded.done():
            self.deliver(TrainerError(f"The upload of step {self.snapshot.step} was cut short.", "Run again."))
        self._thread.shutdown()
        return None if cut_short else self.failure
