"""A session is one process's hold on a run, from its claim to its release."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ...core.errors import (
    DamagedCheckpointError,
    DamagedError,
    DivergedError,
    FencedError,
    MachineError,
    MilepostError,
    TrainerError,
)
from ...core.records import Evaluation, Machine, StepRow
from ...storage.run import layout
from ...storage.run.spending import overhead, spent
from ...storage.run.state import Checkpoint, Kind, Plan, RunState
from ...storage.run.vitals import Vitals, after_step
from ..setup.checks import Setup
from ..setup.request import Outcome, Request
from ..tracking.events import Evaluated, Event, Paced, Stepped, Subscriber
from ..tracking.progress import ProgressLines, log_machine
from ..trainer.client import TrainerClient
from ..trainer.launchers import has_launcher
from ..trainer.protocol import AwaitUpload, Evaluate, Load, Save, SaveBehind, Train, Uploaded
from . import recovery
from .claim import Hold
from .divergence import divergence_error, way_back
from .ending import Ending
from .loop import Bounds, Progress, Snapshot, action_during, may_overlap, next_action
from .overlap import Overlap
from .recorder import Recorder, Upload
from .stop import Stop, StoppedError
from .timesheet import Timesheet

log = logging.getLogger(__name__)

_KILLS_BEFORE_LEAVING_TASKS = 5  # They may be what takes the machine's memory.


class Session:
    """Owns the claim, the stop policy and the trainer's process. The stages reach them only through these methods."""

    def __init__(self, request: Request, stop: Stop, setup: Setup, hold: Hold) -> None:
        self.request, self.stop, self.setup = request, stop, setup
        self.store = hold.writer.store
        self.data = layout.data_store(self.store, setup.config)
        self.ending = Ending(request, stop, hold)
        self._hold, self._writer = hold, hold.writer
        hold.on_pause = stop.pause
        self._trainer = TrainerClient(setup.config, self._should_halt, self._on_report)
        self._subscribers: list[Subscriber] = [ProgressLines(setup.config.log.every_seconds)]
        self._publishing = threading.RLock()
        self._progress = Progress(kills_before=self.state.unclean_stops)
        self._timesheet = Timesheet()
        self._recorder = Recorder(hold, self._timesheet)
        self._machine: Machine | None = None
        self._loading: Checkpoint | None = None
        self._overlap: Overlap | None = None
        self._trained: list[StepRow] = []
        self._vitals = Vitals()
        """These follow the trainer step by step, so that a divergence need not wait for the end of its chunk."""
        self._has_diverged = False
        self._signal_announced = False
        self._scoring_tasks_at: int | None = None
        self._parameters: int | None = None

    @property
    def state(self) -> RunState:
        return self._writer.state

    @property
    def plan(self) -> Plan:
        assert self.state.plan
        return self.state.plan

    @property
    def outcome(self) -> Outcome | None:
        return self.ending.outcome

    def subscribe(self, *subscribers: Subscriber) -> None:
        self._subscribers += subscribers

    def publish(self, event: Event) -> None:
        with self._publishing:
            for subscriber in self._subscribers:
                subscriber(event)

    def raise_if_stopped(self) -> None:
        """This is for work that has nothing to commit first."""
        self._require_claim()
        self.stop.raise_if_stopped()

    def next_action(self) -> Bounds | Checkpoint | Snapshot | None:
        self._require_claim()
        if self._has_diverged or self.state.stops_for(self.state.vitals):
            self.await_commit()
            raise divergence_error(self.store, self.state)
        if overlap := self._overlap:
            if action := action_during(overlap.snapshot, self.state, self._progress, self.stop.budget()):
                return action
            with self.recovering():
                self.await_commit()
        return next_action(self.state, self._progress, self.stop.budget())

    def start_trainer(self) -> None:
        """Returns at once, so that the trainer imports torch while other things are done."""
        self._trainer.start()

    def load(self, checkpoint: Checkpoint | Snapshot | None) -> Machine:
        """Has the trainer hold `checkpoint`, or with None the initial weights. That is free when it already does."""
        if self._writer.is_fenced(self.store):
            raise self._writer.fenced()
        if self._overlap or isinstance(checkpoint, Snapshot):  # The trainer is ahead of the ledger.
            assert self._machine
            return self._machine
        state, self._loading = self.state, checkpoint
        self._vitals = state.vitals or Vitals()
        config = state.config.model_copy(update={"run": self.store.url})
        previous = state.fallback or self._machine or state.machine
        load = Load(config, self.plan, checkpoint, previous, state.origins[:1], self._writer.first_entry)
        loaded = self._trainer.ask(load)
        if loaded.machine != self._machine:
            log_machine(loaded.machine, loaded.parameters, state.machine, resumes=bool(checkpoint))
        self._machine, self._parameters = loaded
        return loaded.machine

    def train(self, bounds: Bounds) -> int:
        """Trains what is loaded, and returns the number of steps that it took."""
        limit, self._trained = self.stop.budget().seconds_before(bounds.upload_seconds), []
        try:
            trained = self._trainer.ask(Train(bounds.until_step, bounds.seconds, limit))
        finally:
            self._timesheet.count(training=sum(row.seconds for row in self._trained))
        self._require_claim()
        self.await_commit()
        self._progress = self._progress._replace(out_of_time=trained.out_of_time)
        if trained.halted and not self._has_diverged:
            self.stop.preempt()  # Another machine of the run was signalled.
        return len(self._trained)

    def snapshot(self, steps: int) -> bool:
        """Starts an upload from host memory, if training can go on meanwhile. Returns whether it did."""
        if self._has_diverged or not may_overlap(self.state, self._progress, self.stop.budget(), steps):
            return False
        step, checkpoint_id = self.state.step + steps, self._writer.new_checkpoint_id()
        snapshot = Snapshot(checkpoint_id, step, steps, self.state.evaluates_at(step))
        self._overlap = overlap = Overlap(snapshot, time.monotonic())
        has_room = self._trainer.ask(SaveBehind(checkpoint_id))
        self._timesheet.count(saving=(seconds := time.monotonic() - overlap.started))
        self._overlap, self._recorder.snapshot_seconds = (overlap, seconds) if has_room else (None, None)
        return has_room

    def in_order(self, work: Callable[[], object]) -> None:
        """Calls `work` now, or during an overlap on its thread. Either way it follows all work that came before."""
        self._overlap.then(work) if self._overlap else work()

    def commit_checkpoint(self, step: int, machine: Machine) -> Checkpoint:
        """Uploads the trainer's state, or waits for its snapshot, and commits that with the chunk's metrics."""
        if overlap := self._overlap:
            upload = Upload(overlap.snapshot.id, overlap.wait_for_upload(), overlap.started, overlapped=True)
        else:
            # Only the next entry can commit this id.
            started, checkpoint_id = time.monotonic(), self._writer.new_checkpoint_id()
            upload = Upload(checkpoint_id, self._trainer.ask(Save(checkpoint_id)), started, overlapped=False)
        committed = self._recorder.commit(upload, step, machine, self._parameters)
        if not overlap:
            self._progress = self._progress.after_commit(len(committed.rows))
        self.publish(committed)
        self.publish(Paced(overhead(self.state)))
        self._writer.sweep()
        return committed.checkpoint

    def await_commit(self) -> None:
        """Waits until an overlapping upload is committed, and raises what went wrong with it."""
        if self._overlap:
            started = time.monotonic()
            self._trainer.ask(AwaitUpload())
            self._end_overlap()
            self._timesheet.count(saving=time.monotonic() - started)

    def evaluate(self, step: int) -> Evaluation | None:
        """Evaluates what is loaded. Under a time limit, it returns None rather than crowd out training."""
        trained = self.state.trained
        with_tasks = self.state.scores_tasks_at(step) and self.state.unclean_stops < _KILLS_BEFORE_LEAVING_TASKS
        self._scoring_tasks_at = step if with_tasks else None
        evaluation = self._trainer.ask(Evaluate(self.stop.budget().seconds_left * (1 if trained else 0.5), with_tasks))
        self._scoring_tasks_at = None
        self._require_claim()
        if evaluation is None and with_tasks and not (self._progress.steps or self.stop.signal or self._overlap):
            self.record("plan", recovery.after_slow_tasks(self.state, step))
        if overlap := self._overlap:
            overlap.snapshot = overlap.snapshot._replace(awaits_evaluation=False)
            if overlap.failure:
                self.await_commit()
        if evaluation is None:
            self._progress = self._progress._replace(evaluations_put_off=True, out_of_time=trained)
        return evaluation

    def record_evaluation(self, checkpoint_id: str, evaluation: Evaluation, seconds: float) -> None:
        """The entry follows the checkpoint's commit, which may still be ahead."""

        def record() -> None:
            self.publish(Evaluated(self._recorder.add_evaluation(checkpoint_id, evaluation, seconds)))

        self._timesheet.count(evaluation=seconds)
        self.in_order(record)

    def record(self, kind: Kind, state: RunState, note: str = "", **seconds: float) -> None:
        """Appends an entry, with `seconds` added to the time spent, and deletes the checkpoints that it lets go."""
        self._timesheet.count(**seconds)
        self._recorder.append(kind, state, note)

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Records a fault and swallows it, so that the loop goes on from the latest commit."""
        try:
            try:
                yield
            except MilepostError as error:
                if not isinstance(error, FencedError):
                    self._end_overlap()
                raise
        except TrainerError as error:
            self._after_fault(error)
        except DamagedCheckpointError as error:
            recovery.pass_over(self._writer, self._loading, error)
        except DivergedError as error:
            # Steps may turn non-finite long after the loss has risen, and then the latest commit is no way back.
            if self.state.vitals and self.state.vitals.stability.is_high:
                raise DivergedError(error.cause, way_back(self.store, self.state)) from None
            raise
        except MachineError as error:
            state, ending = recovery.after_machine_fault(self.state, error)
            self.record("fault", state, error.cause)
            raise ending from None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Listens for signals inside the block, and releases the run at its end, unless that is done."""
        with self.stop.listening():
            try:
                try:
                    yield
                except DamagedError:
                    self.store.require_anchor()  # A run that is deleted or unmounted only looks damaged.
                    raise
            except BaseException as error:
                self._release(error)
                if not isinstance(error, StoppedError):
                    raise
            else:
                self._release(None)

    def _end_overlap(self) -> None:
        """Raises the failure of the upload, which is the earlier of any two."""
        if not (overlap := self._overlap):
            return
        failure, self._overlap = overlap.end(), None
        if self.state.step == overlap.snapshot.step:
            self._progress = self._progress.after_commit(overlap.snapshot.steps)
        if failure:
            self._trainer.close()  # It has been halted, and is ahead of a commit that will not come.
            raise failure

    def _after_fault(self, error: TrainerError) -> None:
        step, self._scoring_tasks_at = self._scoring_tasks_at, None
        state, how = recovery.after_trainer_fault(self.state, error, self._machine, scoring_tasks_at=step)
        # If loading fails too, the next fallback goes on from this one.
        self._machine = self._machine if state.fallback is self.state.fallback else state.fallback
        # This entry also takes the slot of any upload that the trainer left unfinished.
        self.record("fault", spent(state, redone=self._hold.uncommitted_seconds), error.cause)
        self._hold.rows.clear()
        self._has_diverged = False  # The steps that showed it are lost, and will show it again.
        if has_launcher():  # Only the launcher can start the other machines' ranks again.
            raise type(error)(error.cause, f"Start the launchers again, and the run goes on {how}.")
        log.warning("%s Starting again from step %d %s.", error.cause, state.step, how)

    def _release(self, error: BaseException | None) -> None:
        if self.outcome:
            return
        if self.request.purpose != "prepare":
            self._trainer.close()  # No upload may be under way when the entry takes its slot.
        if error and not isinstance(error, StoppedError):
            self.store.patience = 0  # The store may be what failed, and has been waited for already.
        if overlap := self._overlap:
            overlap.end()
            with suppress(MilepostError):
                self._writer.abandon(overlap.snapshot.id)
        self.ending.release(error, self._progress, self._timesheet)

    def _require_claim(self) -> None:
        if self._hold.fenced:
            raise self._writer.fenced()

    def _should_halt(self) -> bool:
        if self.stop.signal and not self._signal_announced:
            self._signal_announced = True
            again = " Press Ctrl-C again to leave at once." if self.stop.signal == signal.SIGINT else ""
            cause = "Asked to pause" if self.stop.pause_asked else self.stop.signal.name
            log.warning("%s: finishing the step and saving it.%s", cause, again)
        upload_failed = self._overlap and self._overlap.failure
        return bool(self.stop.signal or self._hold.fenced or upload_failed or self._has_diverged)

    def _on_report(self, report: StepRow | Uploaded) -> None:
        if isinstance(report, StepRow):
            self._hold.rows.append(report)
            self._trained.append(report)
            self._vitals = after_step(self._vitals, report, self.state.scale)
            self._has_diverged |= self.state.stops_for(self._vitals)
            self.publish(Stepped(report, self.plan.total_steps))
        elif self._overlap:
            self._overlap.deliver(report.result)
