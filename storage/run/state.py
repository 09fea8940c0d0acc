"""The records that a ledger entry holds.

Each entry has the whole state of the run, so the newest is enough to resume. These fields, with those in plan.py
and accounts.py, are the stored format. Unknown keys are ignored when an entry is read, so renaming a field would lose
its value in silence. A new field needs a default that is true of older runs, or else an upgrade in formats.py.
"""

import math
from typing import Literal

from pydantic import Field

from ...core.config import Config
from ...core.errors import BadInputError
from ...core.order.mixture import shifts
from ...core.order.segments import segment_of
from ...core.records import Evaluation, Machine, NewTokens, Record, TaskScores
from ..store import StoredFile
from .accounts import Recovery, Spending, TimeSpent, Waits
from .health_summary import WINDOW_STEPS, HealthSummary, Scale
from .plan import Plan

Phase = Literal["stopped", "paused", "failed", "complete"]
Kind = Literal["claim", "plan", "amend", "commit", "evaluation", "fault", "discard", "rollback", "export", "release"]

# Where the loss of guessing by frequency is unknown, it is taken to be this many nats below that of a blind guess.
_ASSUMED_UNIGRAM_GAIN = 0.1

MOST_RECOVERIES = 5
"""A run that diverges again after this many recoveries in a row needs a person."""
# A recovery has worked once the run is healthy this many periods past the step at which it had begun to diverge.
_LASTING_PERIODS = 5


class Claim(Record):
    """The process that holds the run."""

    token: str
    host: str
    boot: str
    """Together with `host`, this is the scope within which `pid` names one process."""
    pid: int
    process_started: float
    price_per_hour: float | None = None
    follows_preemption: bool = False
    """Whether the previous holder was killed or signalled. This one's start-up then counts as a cost of preemption."""


class Checkpoint(Record):
    id: str
    """`<slot>-<random>`, also the name of its folder. A step does not identify one: rollbacks repeat steps."""
    parent: str | None
    step: int
    tokens: int
    weights_sha256: str
    manifest: StoredFile
    metrics: StoredFile
    """The metrics of the steps since its parent."""
    evaluation_due: bool
    evaluation: Evaluation | None = None
    validation_text: str | None = None
    """Identifies the text that it was evaluated on. Losses on different texts are never compared."""
    has_average: bool | None = None
    """Whether it has averaged weights. None means that this is unknown."""
    finished: bool = False
    """Whether it was the run's last, until the run was extended."""

    @property
    def awaits_evaluation(self) -> bool:
        return self.evaluation_due and self.evaluation is None


class Origin(Record):
    """Where a run's first weights came from."""

    kind: Literal["init", "import", "branch"]
    source: str
    step: int
    sha256: str
    notes: tuple[str, ...] = ()
    """What could not be carried over, or for a branch what was changed."""
    command_sha256: str | None = None
    """Identifies the arguments of a `branch`, so that the same command finds its work again."""
    new_tokens: NewTokens | None = None
    """The weights of `init_from` get rows for these."""


class LeftHistory(Record):
    """A history that a rollback has left, and that the run can return to."""

    slot: int
    """The slot of the entry that has the state from before the rollback."""
    checkpoints: tuple[Checkpoint, ...]
    """Its latest checkpoint, and those that the run stopped keeping when it left."""


class ExportedFile(Record):
    name: str
    size: int
    sha256: str
    git_sha1: str
    """The Hub lists a small file only by this hash."""


class ExportRecord(Record):
    """The run's latest export to one target."""

    to: str
    dtype: str
    raw: bool
    step: int
    weights_sha256: str
    files: tuple[ExportedFile, ...]
    done: bool
    """False from just before the target is changed, until all the files are there."""
    earlier_files: tuple[ExportedFile, ...] = ()
    """The files of earlier exports to it. After a kill, or on another machine's disk, they may still be there."""


class RunState(Record):
    config: Config
    chooses_seq_len: bool = False
    """Until there is a plan: whether `train.seq_len` was left out, and may still be raised to fit the data."""
    is_stage: bool = False
    """Whether it was made as a stage of the run that is one folder up."""
    phase: Phase = "stopped"
    """The run's phase while no process holds it."""
    claim: Claim | None = None
    origins: tuple[Origin, ...] = ()
    """Its own origin comes first, then its parent's, and so on."""
    rewound: bool = False
    """Whether it was rolled back to step 0. It then starts from `origins`, whatever `init_from` names now."""
    plan: Plan | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
    """The checkpoints that are kept, oldest first."""
    left_histories: tuple[LeftHistory, ...] = ()
    can_undo: bool = False
    """Whether `rollback --undo` can return to the last of `left_histories`."""
    returned_to_slot: int | None = None
    """The latest rollback returned to the history that was left in this slot."""
    recoveries: tuple[Recovery, ...] = ()
    """Every recovery from a divergence, oldest first."""
    recovery_phase: Literal["returning", "applied"] | None = None
    """Whether the latest recovery is on its way to its step, or has applied its remedy. A person's change ends it."""
    awaits_its_data: bool = False
    """Whether it is a branch that still has its parent's data in place of its own."""
    machine: Machine | None = None
    """The machine that made the latest commit."""
    fallback: Machine | None = None
    """The hardware settings that `auto` tries next, since its last choice ran out of memory or failed to compile."""
    faults: int = 0
    """Trainer faults since the latest commit."""
    machine_faults: int = 0
    """Number of machines that have broken down since the latest commit."""
    unclean_stops: int = 0
    """Claims since the latest commit that ended without a release."""
    error: str | None = None
    error_may_pass: bool = False
    """Whether `error` may be transient, so that a schedule tries again."""
    diverged: bool = False
    """Whether `error` is a divergence."""
    upload_seconds: float = 0.0
    snapshot_seconds: float | None = None
    """How long training waited for the latest copy to host memory. None while uploads do not overlap."""
    evaluation_seconds: float = 0.0
    step_seconds: float = 0.0
    starts: int = 0
    """Number of sessions that have claimed the run to train it."""
    lost_at: tuple[float, ...] = ()
    """When the latest kills and faults came, in seconds of the run's total time."""
    time: TimeSpent = TimeSpent()
    first_start_seconds: float = 0.0
    """The part of `time.start_up` that came before the first committed step."""
    waits: Waits = Waits()
    spending: Spending = Spending()
    vitals: HealthSummary | None = None
    """The health summary. In an older run it is None until `history.with_health_summary` has filled it in."""
    advanced_slot: int = 0
    """The slot of the entry in which the run last made progress, or was taken up again."""
    revised_slot: int = 0
    """The slot of the latest amendment or rollback."""
    parameters: int | None = None
    tasks: TaskScores = Field(default_factory=dict)
    """The latest scores, which outlive their checkpoint."""
    tasks_step: int | None = None
    tasks_too_slow_at: int | None = None
    tasks_given_up_at: int | None = None
    """The tasks of this step have crashed the trainer or outlasted two jobs, and are not tried again."""
    exports: tuple[ExportRecord, ...] = ()
    reduced: bool = False
    """Whether it is pruned to what exporting needs."""
    deleted: bool = False
    """Whether its files are being deleted."""

    @property
    def latest(self) -> Checkpoint | None:
        return self.checkpoints[-1] if self.checkpoints else None

    @property
    def step(self) -> int:
        return self.latest.step if self.latest else 0

    @property
    def set_aside(self) -> tuple[Checkpoint, ...]:
        """The checkpoints that are stored only so that a rollback can be undone."""
        kept = {checkpoint.id for checkpoint in self.checkpoints}
        left = {checkpoint.id: checkpoint for history in self.left_histories for checkpoint in history.checkpoints}
        return tuple(checkpoint for checkpoint in left.values() if checkpoint.id not in kept)

    @property
    def stored_checkpoints(self) -> tuple[Checkpoint, ...]:
        return self.checkpoints + self.set_aside

    @property
    def has_begun(self) -> bool:
        """Whether it has had weights of its own. Until then, any of its settings may change."""
        return bool(self.checkpoints) or self.rewound

    @property
    def starts_midway(self) -> bool:
        """Whether the run is an import or a branch, which cannot be trained from step 0."""
        return bool(self.origins) and self.origins[0].kind != "init"

    @property
    def trained(self) -> bool:
        """Whether every step is done. Evaluations may still be due."""
        return self.plan is not None and self.step >= self.plan.total_steps

    @property
    def scale(self) -> Scale:
        assert self.plan
        blind_loss = math.log(self.config.model.vocab_size or 1)
        guessing_loss = self.plan.unigram_loss or blind_loss - _ASSUMED_UNIGRAM_GAIN
        return Scale(blind_loss, guessing_loss, self.plan.total_steps, shifts(self.plan.segments))

    @property
    def last_healthy(self) -> Checkpoint | None:
        """In a sound run this is the checkpoint before the latest, since only later steps vouch for one."""
        step = max(self.vitals.stability.healthy_step if self.vitals else 0, self._remedied_at)
        return next((kept for kept in reversed(self.checkpoints) if kept.step <= step), None)

    def stops_for(self, vitals: HealthSummary | None) -> bool:
        """Says whether this summary shows a divergence that stops the training, to fail or to recover."""
        return bool(vitals and vitals.stability.diverged_at) and self.config.train.on_divergence != "continue"

    def recovers_from(self, vitals: HealthSummary) -> bool:
        """Says whether the run would go back by itself, if it diverged with this summary."""
        return self.config.train.on_divergence == "recover" and self.recovery_attempt(vitals) <= MOST_RECOVERIES

    def recovery_attempt(self, vitals: HealthSummary) -> int:
        """Returns the number that the next recovery would have among those in a row."""
        if not self.recovery_phase:
            return 1
        latest = self.recoveries[-1]
        has_lasted = vitals.stability.healthy_step >= latest.onset_step + _LASTING_PERIODS * self.scale.period_steps
        return 1 if has_lasted else latest.attempt + 1

    def return_step(self, vitals: HealthSummary) -> int:
        """Returns the step to which a recovery would go back. It never falls as the run trains on.

        A rise shows a few steps after its cause, so this is a little before the last healthy step. It is not before
        an amendment, a skip or a remedy from which the run went on healthy, since that would undo it.
        """
        stability = vitals.stability
        segment_start = segment_of(self.plan.segments, stability.onset_step).after_step if self.plan else 0
        return max(stability.healthy_step - WINDOW_STEPS, _amended_at(vitals), segment_start, self._remedied_at)

    def warmup_return_step(self, vitals: HealthSummary) -> int:
        """Returns the step to go back to if a rising learning rate is to blame.

        Such a rate stops the loss from falling, and harms the weights, long before it makes the loss rise.
        """
        gain = vitals.stability.last_gain
        if not (gain and gain.was_warming):
            return self.return_step(vitals)
        lowered_at = [recovery.step for recovery in self.recoveries if recovery.peak_lr is not None]
        return min(self.return_step(vitals), max(gain.step - WINDOW_STEPS, _amended_at(vitals), *lowered_at))

    @property
    def _remedied_at(self) -> int:
        """The step from which the run goes on under the latest recovery's remedy, or 0 if it does not."""
        is_applied = self.recovery_phase == "applied" and self.recoveries[-1].step <= self.step
        return self.recoveries[-1].step if is_applied else 0

    @property
    def returning_to(self) -> int | None:
        """The step at which a recovery that is under way will apply its remedy."""
        return self.recoveries[-1].step if self.recovery_phase == "returning" else None

    @property
    def is_left_alone(self) -> bool:
        """Whether a schedule leaves the run alone, so that only an explicit start resumes it."""
        return self.phase == "paused" or (self.phase == "failed" and not self.error_may_pass)

    @property
    def has_unfinished_start(self) -> bool:
        return self.starts_midway and (self.awaits_its_data or not self.checkpoints)

    def unfinished_start(self, url: str) -> BadInputError:
        origin = self.origins[0]
        return BadInputError(
            f"The {origin.kind} of {origin.source} into {url} did not finish.", f"Run `milepost {origin.kind}` again."
        )

    def require_trainable(self, url: str) -> None:
        if self.reduced:
            raise BadInputError(
                f"{url} is complete, and was pruned for export: it has no optimizer state and no training tokens.",
                f"To train on from its weights, start a new run with `init_from: {url}`.",
            )

    def evaluates_at(self, step: int) -> bool:
        assert self.plan
        every = self.config.evaluate.every_steps
        is_due = not every or step % every == 0 or step == self.plan.total_steps or self.scores_tasks_at(step)
        return self.plan.can_evaluate and is_due

    def scores_tasks_at(self, step: int) -> bool:
        assert self.plan
        every = self.config.evaluate.tasks_every_steps
        is_due = step == self.plan.total_steps or bool(every and step % every == 0)
        return bool(self.plan.tasks) and is_due and step != self.tasks_given_up_at

    @property
    def finished(self) -> bool:
        is_evaluated = not any(checkpoint.awaits_evaluation for checkpoint in self.checkpoints)
        return self.trained and is_evaluated and not self.stops_for(self.vitals)


def _amended_at(vitals: HealthSummary) -> int:
    """Returns the step of the latest amendment, or 0 if there is none or the loss had risen before it."""
    # Only the step after a checkpoint can vouch for it.
    return vitals.since_step if vitals.since_step <= vitals.stability.healthy_step + 1 else 0


class Entry(Record):
    format_version = 3

    slot: int
    kind: Kind
    writer: str
    time: float
    """Unix time by the writer's clock. Only the estimate of how long a run waits for machines goes by it."""
    previous_slot: int | None
    previous_sha256: str | None
    note: str = ""
    checkpoint: Checkpoint | None = None
    """The checkpoint that was committed or evaluated, which `state` may no longer keep."""
    state: RunState
