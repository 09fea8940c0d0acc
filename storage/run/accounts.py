"""What a run has spent in time and money, and on recoveries. It is stored as part of the state in state.py."""

from ...core.records import Record
from ...core.text import counted, format_cost, format_duration
from ..store import StoredFile


class TimeSpent(Record):
    """Where the run's time went, in seconds."""

    steps: float = 0.0
    start_up: float = 0.0
    preparation: float = 0.0
    saving: float = 0.0
    evaluation: float = 0.0
    redone: float = 0.0
    """Time spent on steps that a kill, a fault or a rollback undid."""

    @property
    def total(self) -> float:
        return float(sum(seconds for _, seconds in self))

    def plus(self, **seconds: float) -> "TimeSpent":
        return self.replace(**{name: getattr(self, name) + more for name, more in seconds.items()})


class Spending(Record):
    cost: float | None = None
    priced_seconds: float = 0.0
    preempted_seconds: float = 0.0
    """The time that preemptions have cost, in lost steps and further starts."""
    preempted_cost: float = 0.0


class Waits(Record):
    """The time between one machine and the next. It costs no money, but counts against a deadline."""

    seconds: float = 0.0
    longest_seconds: float = 0.0

    def plus(self, seconds: float) -> "Waits":
        return Waits(seconds=self.seconds + seconds, longest_seconds=max(self.longest_seconds, seconds))


class Recovery(Record):
    """One time that the run went back by itself, after it had diverged."""

    slot: int
    """The slot of the entry that went back. The entry before it has the plan under which the run diverged."""
    attempt: int
    """Counts the tries since the run last made lasting progress, from 1."""
    onset_step: int
    """From this step on, the loss was not ordinary."""
    last_step: int
    """The step at which the divergence was certain."""
    healthy_loss: float | None
    diverged_loss: float | None
    """Null if the steps had to be skipped, or gave weights that are not finite."""
    step: int
    """The step that the run returns to. The remedy applies from the next one."""
    checkpoint_step: int
    """The checkpoint that it loads. Any steps from there to `step` are trained again as they were."""
    skipped_batches: int
    peak_lr: float | None
    """The lowered peak learning rate, or null if this recovery left the rate alone."""
    seconds: float
    """The time of the steps that were undone, from `checkpoint_step` to `last_step`."""
    cost: float | None
    """What that time cost, if the machine has a price."""
    metrics: StoredFile
    """The metrics of the abandoned steps, after `step` and up to `last_step`, in the form of a chunk's."""

    @property
    def remedy(self) -> str:
        skipped = f"skipped {counted(self.skipped_batches, 'batch', 'batches')}"
        if self.peak_lr is None:
            return skipped
        return f"{skipped}, with the peak learning rate lowered to {self.peak_lr:.3g}"

    def __str__(self) -> str:
        if self.diverged_loss is None or self.healthy_loss is None:
            trouble = "the steps had to be skipped, or gave numbers that are not finite"
        else:
            trouble = f"the loss rose from {self.healthy_loss:.2f} to {self.diverged_loss:,.2f}"
        steps = counted(self.last_step - self.checkpoint_step, "step")
        price = "" if self.cost is None else f", {format_cost(self.cost)}"
        return (
            f"From step {self.onset_step:,} on, {trouble}. The run went back to step {self.step:,} and {self.remedy}. "
            f"That cost {steps} ({format_duration(self.seconds)}{price})."
        )
