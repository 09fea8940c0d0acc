"""A session is the time for which one process works on a run, from its claim to its release.

It holds the claim and the stop policy, says what to do next, and at the end records why it stopped. The work itself is
done by the tasks, to which the flow hands the parts that they need: the trainer, the checkpointer and the recorder.
`opening.open_session` makes a session.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ...core.errors import DamagedError, DivergedError, FencedError, MilepostError
from ...monitoring.alerts import Alert, alerts_for
from ...monitoring.progress import ProgressLines
from ...monitoring.status import released_status
from ...storage.run.state import Checkpoint, RunState
from ..setup import shortening
from ..setup.checks import Setup
from ..setup.request import Outcome, Reason, Request
from . import divergence, recovery
from .checkpointer import Checkpointer
from .claim import HeldClaim
from .limits import Moment, bounded_chunk, new_ending
from .loop import ChunkBounds, Progress, Snapshot, next_action
from .recorder import Recorder
from .stop import Stop, StoppedError
from .trainer_proxy import TrainerProxy

log = logging.getLogger(__name__)


class Session:
    def __init__(self, request: Request, stop: Stop, setup: Setup, claim: HeldClaim) -> None:
        self.request = request
        self.setup = setup
        self.store = claim.writer.store
        self.stop = stop
        self._claim = claim
        claim.on_pause = stop.pause

        self.recorder = Recorder(claim)
        self.recorder.subscribe(ProgressLines(setup.config.log.every_seconds))
        self.trainer = TrainerProxy(setup.config, claim, self.recorder, self._should_halt)
        self.checkpointer = Checkpointer(self.trainer, claim.writer, self.recorder)

        self.out_of_time = False
        """The time limit leaves no room for what was last tried."""
        self._evaluations_put_off = False

        self._other_stages: shortening.OtherStages | None = None

        self._was_prepared = self.state.plan is not None
        self._final_state: RunState | None = None
        self.outcome: Outcome | None = None
        """Set at the release, whether or not the store takes the last entry."""

    @property
    def state(self) -> RunState:
        return self.recorder.state

    @property
    def has_work(self) -> bool:
        """Says whether the flow is needed. For a run that is complete, Prefect is not even started."""
        if self.request.purpose == "prepare" or not self.state.finished:
            return True
        if shortening.has_other_limits(self.store, self.state, self.setup.config):
            return True
        changes_keep = self.setup.config.keep != self.state.config.keep
        return bool(self.setup.changes) or changes_keep or self.setup.exports.has_work

    # What to do next, and when to stop.

    def next_action(self) -> ChunkBounds | Checkpoint | Snapshot | None:
        """Returns a chunk to train, a checkpoint or a pending snapshot to evaluate, or None at the session's end."""
        self._claim.raise_if_fenced()
        while True:
            self._deal_with_divergence()
            self._keep_the_limits()
            pending = self.checkpointer.pending
            action = next_action(self.state, self._progress(), self.stop.budget(), pending)
            if isinstance(action, ChunkBounds):
                return bounded_chunk(action, self._state_by_now(), self._moment())
            if action or not pending:
                return action
            # Nothing can be done during the upload, but there may be something after its commit.
            with self.recovering():
                self.checkpointer.wait()

    def put_off_evaluations(self) -> None:
        """An evaluation was cut short. Training comes first now, and if none is left the session ends."""
        self._evaluations_put_off = True
        self.out_of_time = self.state.trained

    def recovering(self) -> AbstractContextManager[None]:
        """Records a fault inside the block and swallows it, if the loop can go on from the latest commit."""
        return recovery.recovering(self._claim, self.trainer, self.checkpointer, self.recorder)

    def raise_if_stopped(self) -> None:
        """For work that has nothing to commit before it stops, such as preparation."""
        self._claim.raise_if_fenced()
        self.stop.raise_if_stopped()

    def _progress(self) -> Progress:
        committed = self.checkpointer.committed
        return committed._replace(out_of_time=self.out_of_time, evaluations_put_off=self._evaluations_put_off)

    def _should_halt(self) -> bool:
        """Asked while the trainer works. Once this is true, the trainer stops at its next step."""
        if self.stop.signal:
            self.stop.announce()
            return True
        return self._claim.fenced or self.checkpointer.has_failed or self.trainer.has_diverged

    # Divergence.

    def _deal_with_divergence(self) -> None:
        """Fails the run or takes it back if it has diverged, and applies a recovery's remedy once that is due."""
        if self.trainer.has_diverged or self.state.stops_for(self.state.vitals):
            self.checkpointer.wait()
            vitals = self.trainer.vitals if self.trainer.has_diverged else self.state.vitals
            assert vitals
            if not self.state.recovers_from(vitals):
                raise divergence.failure(self.store, self.state, vitals)
            divergence.go_back(self._claim, self.trainer, self.recorder, vitals)
        if self.state.latest and self.state.step == self.state.returning_to:
            with self.recovering():
                divergence.apply_remedy(self.store, self.recorder)

    # The deadline and the cap on cost.

    def _keep_the_limits(self) -> None:
        """Moves the run's end if its limits call for that, and records it as an amendment."""
        if self.stop.signal:
            return  # There is just time to save, and the next machine will know more.
        ending = new_ending(self._state_by_now(), self._moment())
        if ending and self.checkpointer.pending:
            with self.recovering():
                self.checkpointer.wait()  # No entry may come before its commit.
            ending = new_ending(self._state_by_now(), self._moment())
        if not ending:
            self._note_other_limits()
            return
        state, effects = shortening.ended_at(self.store, self.state, ending)
        assert state.plan
        note = shortening.describe(state.plan)
        self.recorder.record("amend", state, note)
        log.warning("%s%s", note, "".join(f"\n  {effect}" for effect in effects))

    def _note_other_limits(self) -> None:
        """Records that a shortened run has been looked at under new limits, so that the next start has no work."""
        plan = self.state.plan
        limits = (self.state.config.train.limits, self._moment().others.limits)
        if self.state.finished and plan and plan.shortening and plan.shortening.limits != limits:
            plan = plan.replace(shortening=plan.shortening.replace(limits=limits))
            self.recorder.record("plan", self.state.replace(plan=plan))

    def _state_by_now(self) -> RunState:
        """The state with the time and the cost that no entry has yet."""
        return self.recorder.time.added_to(self.state, steps=self._claim.uncommitted_seconds)

    def _moment(self) -> Moment:
        if self._other_stages is None:
            self._other_stages = shortening.other_stages(self.store, self.state)
        pending = self.checkpointer.pending
        return Moment(
            now=shortening.now(),
            step=pending.step if pending else self.state.step,
            is_starting=not (pending or self.checkpointer.committed.steps),
            others=self._other_stages,
        )

    # The release.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Listens for signals inside the block, and releases the run at its end. Such blocks may be nested."""
        with self.stop.listening():
            try:
                try:
                    yield
                except DamagedError:
                    self.store.require_anchor()  # A run that is deleted or unmounted only looks damaged.
                    raise
            except StoppedError as stopped:
                self._release(stopped)
            except BaseException as error:
                self._release(error)
                raise
            else:
                self._release(None)

    def alerts(self) -> list[Alert]:
        """Lists what people should hear of the run as it is now."""
        if self._claim.fenced:
            return []  # The process that has taken over speaks for the run.
        state = self.state
        if state.claim and self.outcome and self._final_state:
            state = self._final_state  # The store did not take the release.
        elif state.claim:
            state = state.replace(phase="stopped")
        return alerts_for(released_status(self.store.url, state), state)

    def _release(self, error: BaseException | None) -> None:
        if self.outcome:
            return
        if self.request.purpose != "prepare":
            self.trainer.close()  # No upload may be under way when the entry takes its slot.
        if error and not isinstance(error, StoppedError):
            self.store.retry_seconds = 0  # The store may be what failed, and has been waited for already.
        self.checkpointer.close()

        # Being stopped is no failure, and neither is a second Ctrl-C.
        failure = error if isinstance(error, Exception) and not isinstance(error, StoppedError) else None
        if not failure:
            self._claim.check_for_pause()  # A request may have come since the last heartbeat.
        if isinstance(error, FencedError):
            self._claim.fenced = True
        reason = self._reason(error)
        self.recorder.time.count()
        state = self.recorder.time.move_into(self.state, redone=self._claim.uncommitted_seconds)
        self._final_state = self._with_final_phase(state, reason, failure)
        try:
            self._claim.release(self._final_state, "failed" if failure else reason)
        except MilepostError:
            if not error:  # Otherwise it would hide the error that ended the session.
                raise
        finally:
            status = released_status(self.store.url, self.state)
            pause_asked = self.stop.pause_asked and reason == "paused"
            done = self.checkpointer.committed
            self.outcome = Outcome(
                reason=reason, status=status, pause_asked=pause_asked, steps=done.steps, chunks=done.chunks
            )

    def _reason(self, error: BaseException | None) -> Reason:
        if isinstance(error, KeyboardInterrupt):
            return "paused"
        stop_reason = self.stop.reason
        if self.request.purpose == "prepare":
            return stop_reason if error and stop_reason else "prepared"
        if self.state.finished and not error:
            return "complete"
        if self.stop.budget().bound_reached(self._progress()) and not self.stop.signal:
            return "bound"
        return stop_reason or "time_limit"

    def _with_final_phase(self, state: RunState, reason: Reason, failure: Exception | None) -> RunState:
        if self.request.purpose == "prepare":
            # Only training lifts a pause or a failure, though a run whose first preparation failed needs just another.
            if state.phase == "paused" or (state.phase == "failed" and self._was_prepared):
                return state
            # An amendment that cannot be prepared leaves the run as it was, and so does not fail it.
            if failure and self._was_prepared:
                return state
        if failure:
            return _failed(state, failure)
        if state.finished:
            return state.replace(phase="complete", error=None)
        # Ctrl-C and Cancel in an arm are meant for its sweep, whose next start must not find the arm paused.
        is_for_the_sweep = self.request.is_arm and not self.stop.pause_asked
        if reason == "paused" and not is_for_the_sweep:
            return state.replace(phase="paused", error=None)
        return state.replace(phase="stopped", error=None)


def _failed(state: RunState, failure: Exception) -> RunState:
    state = state.replace(phase="failed", diverged=isinstance(failure, DivergedError))
    if isinstance(failure, MilepostError):
        return state.replace(error=str(failure), error_may_pass=failure.is_transient)
    return state.replace(error=f"{type(failure).__name__}: {failure}", error_may_pass=True)
