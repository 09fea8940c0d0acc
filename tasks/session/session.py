"""A session is one process's hold on a run, from its claim to its release."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.errors import (
    BadInputError,
    DamagedCheckpointError,
    FencedError,
    MachineError,
    MilepostError,
    TrainerError,
)
from ...core.fallbacks import fallback_for
from ...core.records import Evaluation, Machine, StepRow
from ...storage.run import layout
from ...storage.run.checkpoints import Saved, complete_upload
from ...storage.run.state import Checkpoint, Kind, Phase, Plan, RunState
from ...storage.run.status import released_status
from ..setup.checks import Setup
from ..setup.request import Outcome, Reason, Request
from ..tracking.events import Committed, Event, Stepped, Subscriber
from ..tracking.progress import ProgressLines, log_machine, machine_change
from ..trainer.client import TrainerClient
from ..trainer.protocol import Evaluate, Load, Save, Train
from ..trainer.ranks import launched_by_torchrun
from .claim import Hold
from .loop import Bounds, Progress, next_action
from .rollback import fallen_back
from .stop import Stop, StoppedError

log = logging.getLogger(__name__)

_MOST_MACHINE_FAULTS = 5


class Session:
    """Owns the claim, the stop policy and the trainer's process. The stages reach them only through these methods."""

    def __init__(self, request: Request, stop: Stop, setup: Setup, hold: Hold) -> None:
        self.request, self.stop, self.setup = request, stop, setup
        self.store = hold.writer.store
        self.data = layout.data_store(self.store, setup.config)
        self.outcome: Outcome | None = None
        self._hold, self._writer = hold, hold.writer
        self._trainer = TrainerClient(setup.config, self._should_halt, self._on_row)
        self._subscribers: list[Subscriber] = [ProgressLines(setup.config.log.every_seconds)]
        self._progress = Progress(follows_a_kill=self.state.unclean_stops > 0)
        self._machine: Machine | None = None
        self._loading: Checkpoint | None = None
        self._uncounted_since = request.asked_at
        self._signal_announced = False

    @property
    def state(self) -> RunState:
        return self._writer.state

    @property
    def plan(self) -> Plan:
        assert self.state.plan
        return self.state.plan

    def subscribe(self, *subscribers: Subscriber) -> None:
        self._subscribers += subscribers

    def publish(self, event: Event) -> None:
        for subscriber in self._subscribers:
            subscriber(event)

    def raise_if_stopped(self) -> None:
        """This is for work that has nothing to commit first."""
        self._require_claim()
        self.stop.raise_if_stopped()

    def next_action(self) -> Bounds | Checkpoint | None:
        self._require_claim()
        return next_action(self.state, self._progress, self.stop.budget())

    def start_trainer(self) -> None:
        """Returns at once, so that the trainer imports torch while other things are done."""
        self._trainer.start()

    def load(self, checkpoint: Checkpoint | None) -> Machine:
        """Has the trainer hold `checkpoint`, or with None the initial weights. That is free when it already does."""
        if self._writer.is_fenced(self.store):
            raise self._writer.fenced()
        state, self._loading = self.state, checkpoint
        config = state.config.model_copy(update={"run": self.store.url})
        previous = state.fallback or self._machine or state.machine
        loaded = self._trainer.ask(Load(config, self.plan, checkpoint, previous, state.origins[:1]))
        if loaded.machine != self._machine:
            log_machine(loaded.machine, loaded.parameters, state.machine, resumes=bool(checkpoint))
        self._machine = loaded.machine
        return loaded.machine

    def train(self, bounds: Bounds) -> int:
        """Trains what is loaded, and returns the number of steps that it took."""
        limit = self.stop.budget().seconds_before(bounds.upload_seconds)
        trained = self._trainer.ask(Train(bounds.until_step, bounds.seconds, limit))
        self._progress = self._progress._replace(out_of_time=trained.out_of_time)
        if trained.halted:
            self.stop.preempt()  # Another machine of the run was signalled.
        self._require_claim()
        return len(self._hold.rows)

    def upload(self) -> tuple[str, Saved]:
        """Uploads what the trainer holds, under an id that only the next entry can commit."""
        checkpoint_id = self._writer.new_checkpoint_id()
        return checkpoint_id, self._trainer.ask(Save(checkpoint_id))

    def commit_checkpoint(
        self, checkpoint_id: str, saved: Saved, step: int, machine: Machine, started: float
    ) -> Checkpoint:
        """Commits an upload, which began at `started`, and the chunk's metrics with one ledger entry."""
        rows = tuple(self._hold.rows)
        checkpoint = complete_upload(self.store, self.state, checkpoint_id, step, saved, machine, rows)
        seconds = time.monotonic() - started
        state = self._with_time_spent(self.state, steps=self._hold.uncommitted_seconds, saving=seconds)
        state = state.replace(machine=machine, upload_seconds=seconds, step_seconds=rows[-1].seconds if rows else 0.0)
        try:
            self._writer.commit(checkpoint, state, machine_change(self.state.machine, machine))
        except FencedError:
            self._writer.abandon(checkpoint_id)
            raise
        self._hold.rows.clear()
        steps, chunks, commits, *_ = self._progress
        self._progress = self._progress._replace(
            steps=steps + len(rows), chunks=chunks + bool(rows), commits=commits + 1
        )
        self.publish(Committed(checkpoint, rows, sum(file.size for file in saved.files), seconds))
        self._writer.sweep()
        return checkpoint

    def evaluate(self) -> Evaluation | None:
        """Evaluates what is loaded. Under a time limit, it returns None rather than crowd out training."""
        trained = self.state.trained
        evaluation = self._trainer.ask(Evaluate(self.stop.budget().seconds_left * (1 if trained else 0.5)))
        self._require_claim()
        if evaluation is None:
            self._progress = self._progress._replace(evaluations_put_off=True, out_of_time=trained)
        return evaluation

    def record(
        self, kind: Kind, state: RunState, note: str = "", checkpoint: Checkpoint | None = None, **seconds: float
    ) -> None:
        """Appends an entry, with `seconds` added to the time spent, and deletes the checkpoints that it lets go."""
        self._writer.append(kind, self._with_time_spent(state, **seconds), note, checkpoint)
        self._writer.sweep()

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Records a fault and swallows it, so that the loop goes on from the latest commit."""
        try:
            yield
        except TrainerError as error:
            self._after_fault(error)
        except DamagedCheckpointError as error:
            self._after_damage(error)
        except MachineError as error:
            count = self.state.machine_faults + 1
            self.record("fault", self.state.replace(machine_faults=count), error.cause)
            if count <= _MOST_MACHINE_FAULTS:
                raise
            raise MilepostError(
                f"{error.cause}\nThat makes {count} such faults without a commit, so they may not be the machine's.",
                "Try other hardware or another build of torch, and start the run again explicitly.",
            ) from None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Listens for signals inside the block, and releases the run at its end, unless that is done."""
        with self.stop.listening():
            try:
                yield
            except BaseException as error:
                self._release(error)
                if not isinstance(error, StoppedError):
                    raise
            else:
                self._release(None)

    def _after_fault(self, error: TrainerError) -> None:
        state, config = self.state, self.state.config
        if fallback := self._machine and fallback_for(error, self._machine, config.hardware):
            self._machine, how = fallback  # If loading fails too, the next fallback goes on from this one.
            state = state.replace(fallback=self._machine)
        elif (state := state.replace(faults=state.faults + 1)).faults > config.chunk.retries or launched_by_torchrun():
            raise error
        else:
            how = f"(retry {state.faults} of {config.chunk.retries})"
        # This entry also takes the slot of any upload that the trainer left unfinished.
        self.record("fault", state, error.cause, redone=self._hold.uncommitted_seconds)
        self._hold.rows.clear()
        if launched_by_torchrun():  # Only torchrun can start the other machines' ranks again.
            raise type(error)(error.cause, f"Start the launchers again, and the run goes on {how}.")
        log.warning("%s Starting again from step %d %s.", error.cause, state.step, how)

    def _after_damage(self, error: DamagedCheckpointError) -> None:
        state = self.state
        if self._loading != state.latest:
            log.warning("%s That checkpoint is no longer kept.", error.cause)
            kept = tuple(checkpoint for checkpoint in state.checkpoints if checkpoint != self._loading)
            self._writer.append("discard", state.replace(checkpoints=kept), error.cause)
            return
        earlier, undone, notes = fallen_back(self.store, state)
        self._writer.append("rollback", earlier, error.cause)
        log.warning("%s", " ".join([error.cause, f"Rolled back to step {earlier.step}.", *notes]))
        if undone:
            raise BadInputError(
                f"Rolling back to step {earlier.step} also undid a later --amend: {'; '.join(undone)}.",
                "Run again to continue with the earlier settings, or give the change again with --amend.",
            )

    def _release(self, error: BaseException | None) -> None:
        if self.outcome:
            return
        self._trainer.close()  # No upload may be under way when the entry takes its slot.
        reason, failed = self._reason(error), isinstance(error, Exception) and not isinstance(error, StoppedError)
        self._hold.fenced |= isinstance(error, FencedError)
        if error and not isinstance(error, StoppedError):
            self.store.patience = 0  # The store may be what failed, and has been waited for already.
        state = self._with_time_spent(self.state, redone=self._hold.uncommitted_seconds)
        try:
            self._hold.release(_ended(state, reason, error if failed else None), "failed" if failed else reason)
        except MilepostError:
            if not error:
                raise
        finally:
            self.outcome = Outcome(reason=reason, status=released_status(self.store.url, self.state))

    def _reason(self, error: BaseException | None) -> Reason:
        if isinstance(error, KeyboardInterrupt):
            return "paused"
        if self.request.purpose == "prepare":
            return (error and self.stop.reason) or "prepared"
        if self.state.finished and not error:
            return "complete"
        bound = self.stop.budget().bound_reached(self._progress) and not self.stop.signal
        return "bound" if bound else self.stop.reason or "time_limit"

    def _with_time_spent(self, state: RunState, **seconds: float) -> RunState:
        """Whatever else has passed since the last call counts as start-up."""
        since, self._uncounted_since = self._uncounted_since, time.time()
        rest = max(0.0, self._uncounted_since - since - sum(seconds.values()))
        return state.replace(time=state.time.plus(start_up=rest, **seconds))

    def _require_claim(self) -> None:
        if self._hold.fenced:
            raise self._writer.fenced()

    def _should_halt(self) -> bool:
        if self.stop.signal and not self._signal_announced:
            self._signal_announced = True
            again = " Press Ctrl-C again to leave at once." if self.stop.signal == signal.SIGINT else ""
            log.warning("%s: finishing the step and saving it.%s", self.stop.signal.name, again)
        return bool(self.stop.signal) or self._hold.fenced

    def _on_row(self, row: StepRow) -> None:
        self._hold.rows.append(row)
        self.publish(Stepped(row, self.plan.total_steps))


def _ended(state: RunState, reason: Reason, failure: BaseException | None) -> RunState:
    if failure:
        text = str(failure) if isinstance(failure, MilepostError) else f"{type(failure).__name__}: {failure}"
        may_pass = not isinstance(failure, MilepostError) or failure.may_pass
        return state.replace(phase="failed", error=text, error_may_pass=may_pass)
    phase: Phase = "complete" if state.finished else "paused" if reason == "paused" else "stopped"
    return state.replace(phase="paused" if reason == "prepared" and state.phase == "paused" else phase, error=None)
