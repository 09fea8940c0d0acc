"""The session's side of the trainer, which is a child process.

Each method sends one command and waits for the reply. Meanwhile the trainer reports every step. The proxy keeps those
rows until their commit, passes them on to subscribers, and checks them for divergence, so that a run which diverges
is stopped in the middle of its chunk.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...core.config import Config
from ...core.errors import MilepostError
from ...core.records import Evaluation, Machine, StepRow
from ...monitoring.events import Stepped
from ...monitoring.goodput import mean_session_seconds
from ...monitoring.progress import log_machine
from ...storage.run.checkpoints import SavedState
from ...storage.run.health_summary import HealthSummary, after_step
from ...storage.run.state import Checkpoint
from ..trainer.client import TrainerClient
from ..trainer.protocol import AwaitUpload, Evaluate, Load, Save, SaveInBackground, Train, Uploaded
from .claim import HeldClaim
from .recorder import Recorder


class TrainResult(NamedTuple):
    steps: int
    out_of_time: bool
    """Another step would not have fitted the time limit."""
    halted: bool
    """The trainer was told to stop, by this process or by a signal to another machine of the run."""


class TrainerProxy:
    def __init__(self, config: Config, claim: HeldClaim, recorder: Recorder, should_halt: Callable[[], bool]) -> None:
        self._client = TrainerClient(config, should_halt, self._on_report)
        self._claim = claim
        self._recorder = recorder
        self._chunk_rows: list[StepRow] = []
        self._upload: Future[SavedState] | None = None

        self.machine: Machine | None = None
        """The hardware, and the choices of `auto`, with which the trainer last loaded or is to load next."""
        self.parameters: int | None = None
        self.vitals = HealthSummary()
        """The run's health as of the latest step. It stays as it is at the step that shows a divergence."""
        self.has_diverged = False

        # After a fault, these say what the trainer was busy with.
        self.last_requested: Checkpoint | None = None
        self.evaluating_at: int | None = None
        self.scoring_tasks_at: int | None = None

    def start(self) -> None:
        """Returns at once, so that the trainer imports torch while other things are done."""
        self._client.start()

    def close(self) -> None:
        """Kills the trainer. The next command starts another."""
        self._client.close(is_idle=not self._upload or self._upload.done())

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Loads `checkpoint`, or with None the initial weights. That is free if they are in memory already."""
        writer = self._claim.writer
        state = writer.state
        assert state.plan
        self.last_requested = checkpoint
        self.vitals = state.vitals or HealthSummary()
        command = Load(
            config=state.config.model_copy(update={"run": writer.store.url}),
            plan=state.plan,
            checkpoint=checkpoint,
            previous=state.fallback or self.machine or state.machine,
            origins=state.origins,
            claim=writer.first_entry,
            life_seconds=mean_session_seconds(state),
        )
        loaded = self._client.ask(command)
        if loaded.machine != self.machine:
            log_machine(loaded.machine, loaded.parameters, state.machine, resumes=checkpoint is not None)
        self.machine = loaded.machine
        self.parameters = loaded.parameters

    def train(self, until_step: int, seconds: float, limit_seconds: float) -> TrainResult:
        """Trains what is loaded. No step starts after `seconds`, or would end after `limit_seconds`."""
        self._chunk_rows = []
        self.evaluating_at = None
        try:
            trained = self._client.ask(Train(until_step, seconds, limit_seconds))
        finally:
            self._recorder.time.count(training=sum(row.seconds for row in self._chunk_rows))
        self._claim.raise_if_fenced()
        return TrainResult(len(self._chunk_rows), trained.out_of_time, trained.halted)

    def evaluate(self, step: int, limit_seconds: float, *, with_tasks: bool) -> Evaluation | None:
        """Evaluates what is loaded, which is `step`. Returns None if that was cut short."""
        self.evaluating_at = step
        self.scoring_tasks_at = step if with_tasks else None
        evaluation = self._client.ask(Evaluate(limit_seconds, with_tasks))
        # A fault skips these lines, and is then blamed on the evaluation or its tasks.
        self.evaluating_at = None
        self.scoring_tasks_at = None
        self._claim.raise_if_fenced()
        return evaluation

    def save(self, checkpoint_id: str) -> SavedState:
        """Uploads straight from the trainer's memory."""
        return self._client.ask(Save(checkpoint_id))

    def save_in_background(self, checkpoint_id: str, saved: Future[SavedState]) -> bool:
        """Starts an upload from a copy in host memory, or returns False if there is no room for one.

        The trainer is heard only while a command is under way, so `saved` gets its result during a later one.
        """
        self._upload = saved
        return self._client.ask(SaveInBackground(checkpoint_id))

    def wait_for_upload(self) -> None:
        self._client.ask(AwaitUpload())

    def forget_uncommitted_steps(self) -> None:
        self._claim.uncommitted_rows.clear()
        self.has_diverged = False  # If the steps that showed it are trained again, they will show it again.

    def _on_report(self, report: StepRow | Uploaded) -> None:
        if isinstance(report, StepRow):
            self._on_step(report)
        else:
            self._on_uploaded(report.result)

    def _on_step(self, row: StepRow) -> None:
        state = self._recorder.state
        assert state.plan
        self._claim.uncommitted_rows.append(row)
        self._chunk_rows.append(row)
        if not self.has_diverged:  # How many more steps come before the trainer halts is a matter of timing.
            self.vitals = after_step(self.vitals, row, state.scale)
            self.has_diverged = state.stops_for(self.vitals)
        self._recorder.publish(Stepped(row, state.plan.total_steps))

    def _on_uploaded(self, result: SavedState | MilepostError) -> None:
        if self._upload is None or self._upload.done():
            return  # The checkpointer has given this upload up.
        if isinstance(result, MilepostError):
            self._upload.set_exception(result)
        else:
            self._upload.set_result(result)
