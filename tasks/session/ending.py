"""Says why a session has ended, and releases the run in the state that follows from that."""

from ...core.errors import DivergedError, FencedError, MilepostError
from ...storage.run.state import Phase, RunState
from ...storage.run.status import released_status
from ..setup.request import Outcome, Reason, Request
from ..tracking.alerts import Alert, alerts_for
from .claim import Hold
from .loop import Progress
from .stop import Stop, StoppedError
from .timesheet import Timesheet


class Ending:
    def __init__(self, request: Request, stop: Stop, hold: Hold) -> None:
        self._request, self._stop, self._hold, self._writer = request, stop, hold, hold.writer
        self.outcome: Outcome | None = None
        self._state: RunState | None = None
        """The run ended in this state, also where the store could not record that."""
        self._was_prepared = bool(hold.writer.state.plan)

    def release(self, error: BaseException | None, progress: Progress, timesheet: Timesheet) -> None:
        """Sets the outcome, whether or not the store takes the last entry."""
        failure = error if isinstance(error, Exception) and not isinstance(error, StoppedError) else None
        if not failure:
            self._hold.hear_pause()  # A request may have come since the last heartbeat.
        reason = self._reason(error, progress)
        self._hold.fenced |= isinstance(error, FencedError)
        timesheet.count()
        state = timesheet.added_to(self._writer.state, redone=self._hold.uncommitted_seconds)
        stays_open = reason == "paused" and self._request.is_arm and not self._stop.pause_asked
        if self._request.purpose == "prepare" and self._keeps_its_phase(state, failure):
            self._state = state
        elif failure:
            self._state = _failed(state, failure)
        else:
            self._state = _stopped(state, "signal" if stays_open else reason)
        try:
            self._hold.release(self._state, "failed" if failure else reason)
        except MilepostError:
            if not error:
                raise
        finally:
            status = released_status(self._writer.store.url, self._writer.state)
            self.outcome = Outcome(
                reason=reason, status=status, pause_asked=self._stop.pause_asked and reason == "paused"
            )

    def alerts(self) -> list[Alert]:
        """Lists what people should hear of the run as it is now. One that has taken it over speaks for itself."""
        state = self._writer.state
        if state.claim:
            state = self._state if self.outcome and self._state else state.replace(phase="stopped")
        return [] if self._hold.fenced else alerts_for(released_status(self._writer.store.url, state), state)

    def _keeps_its_phase(self, state: RunState, failure: Exception | None) -> bool:
        """Only training lifts a pause or a failure, though a run whose first preparation failed needs just another.

        An amendment that cannot be prepared leaves the run as it was, and so does not fail it.
        """
        if state.phase == "paused":
            return True
        return self._was_prepared and (state.phase == "failed" or bool(failure))

    def _reason(self, error: BaseException | None, progress: Progress) -> Reason:
        stop = self._stop
        if isinstance(error, KeyboardInterrupt):
            return "paused"
        if self._request.purpose == "prepare":
            return (error and stop.reason) or "prepared"
        if self._writer.state.finished and not error:
            return "complete"
        return "bound" if stop.budget().bound_reached(progress) and not stop.signal else stop.reason or "time_limit"


def _failed(state: RunState, failure: Exception) -> RunState:
    if isinstance(failure, MilepostError):
        text, may_pass = str(failure), failure.may_pass
    else:
        text, may_pass = f"{type(failure).__name__}: {failure}", True
    diverged = isinstance(failure, DivergedError)
    return state.replace(phase="failed", error=text, error_may_pass=may_pass, diverged=diverged)


def _stopped(state: RunState, reason: Reason) -> RunState:
    phase: Phase = "complete" if state.finished else "paused" if reason == "paused" else "stopped"
    return state.replace(phase=phase, error=None)
