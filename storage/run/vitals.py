"""A summary of a run's losses, evaluations and speed, from which health.py judges it.

Reading the metrics of a long run takes thousands of requests. So each step and evaluation is folded into a summary of
fixed size, which every ledger entry carries. An amendment starts the summary afresh, since the losses that follow it
are not comparable with those before.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

from pydantic import model_validator

from ...core.records import Evaluation, Machine, Record, StepRow
from .stability import CLEAR_EXCESS, DIVERGED_RISE, WINDOW_STEPS, Scale, Stability, ordinary_rise

# A chunk is slow below this share of the usual speed. A smaller drop is common on shared machines.
_SLOW_SHARE = 0.6
# In a chunk of fewer steps, even the median step may be one that included compiling.
_FEWEST_TIMED_STEPS = 3
# Speeds are compared only while these fields of `Machine` stay the same.
_SPEED_DEPENDS_ON = {
    "device_name",
    "processes",
    "precision",
    "threads",
    "compile",
    "parallel",
    "activation_checkpointing",
    "micro_batch_rows",
    "deterministic",
}

# The noise is a running mean over about this many windows, so that it follows the run as its loss settles.
_NOISE_MEMORY_WINDOWS = 20
# Half of all pairs of normally distributed values are this close.
_MEDIAN_GAP_IN_SIGMAS = 0.954
# A window must be this far below the best to count as progress, or a flat loss would keep setting records.
_SMALLEST_GAIN = 0.01
# Losses are rounded, to keep ledger entries short.
_LOSS_DECIMALS = 4

# As many as the health rules look at.
_REMEMBERED_SKIPS = 10
_REMEMBERED_SCORES = 2
# Under fp16 the loss scale starts high and finds its level by overflowing, so overflows this early are not counted.
_SCALE_SETTLING_STEPS = 50


class Losses(Record):
    """The training loss, as the medians of windows of steps. A median passes over a spike of a step or two."""

    count: int = 0
    """Number of steps that are summarised."""
    first: float | None = None
    tail: tuple[float, ...] = ()
    """The losses of the latest steps, a window's worth."""
    noise: float = 0.0
    """The standard deviation of one step's loss, measured while the run was sound."""
    worst: float = 0.0
    best: float | None = None
    best_step: int = 0
    """The step at which `best` last improved."""
    above_since: int | None = None
    """Every window from this step on has been well above `best`."""
    windows_above: int = 0

    @property
    def recent(self) -> float | None:
        return median(self.tail) if self.tail else None

    def afresh(self) -> "Losses":
        """Returns an empty summary. A run whose loss has blown up keeps its first loss, or the rise would be hidden."""
        if self.first is not None and (self.recent or 0) > self.first + CLEAR_EXCESS:
            return Losses(first=self.first)
        return Losses()

    def after(self, step: int, loss: float, *, warming: bool) -> "Losses":
        """Adds the loss of one step. `warming` says that the learning rate is rising."""
        tail = (*self.tail, round(loss, _LOSS_DECIMALS))[-WINDOW_STEPS:]
        first = tail[0] if self.first is None else self.first
        losses = self.replace(count=self.count + 1, first=first, tail=tail)
        if losses.count % WINDOW_STEPS != 0:
            return losses
        losses = losses.replace(worst=max(self.worst, median(tail)))
        return losses._after_window(step, warming)

    def _after_window(self, step: int, warming: bool) -> "Losses":
        level = median(self.tail)
        best = self.best
        if warming and level < (self.first or 0) + DIVERGED_RISE:
            best = None  # A pretrained model's loss rises during the warm-up, and that is no spike.
        if best is not None and level > best + ordinary_rise(best, self.noise):
            since = self.above_since or step - WINDOW_STEPS + 1
            return self.replace(above_since=since, windows_above=self.windows_above + 1)

        # The gaps between neighbouring steps measure the noise without the trend.
        gaps = [abs(later - earlier) for earlier, later in pairwise(self.tail)]
        window_noise = median(gaps) / _MEDIAN_GAP_IN_SIGMAS
        windows = min(self.count // WINDOW_STEPS, _NOISE_MEMORY_WINDOWS)
        noise = round(self.noise + (window_noise - self.noise) / windows, _LOSS_DECIMALS)
        losses = self.replace(noise=noise, above_since=None, windows_above=0)
        if best is None or level < best - _SMALLEST_GAIN:
            return losses.replace(best=level, best_step=step)
        return losses


class Score(Record):
    """The validation loss and the training loss at one step."""

    step: int
    validation: float
    training: float
    tokens: int


class Scores(Record):
    text: str | None = None
    """Identifies the validation text. Losses on different texts are never compared."""
    best: Score | None = None
    since_best: tuple[Score, ...] = ()
    """The latest scores after the best one."""


class Speed(Record):
    """Tokens a second, on one kind of hardware and one length of row."""

    hardware: str = ""
    usual: float = 0.0
    usual_seconds: float = 0.0
    """The training time over which `usual` is the mean."""
    latest: float = 0.0
    slow_since: int | None = None
    slow_seconds: float = 0.0


class Vitals(Record):
    since_step: int = 0
    seq_len: int = 0
    lr: float = 0.0
    losses: Losses = Losses()
    stability: Stability = Stability()
    skips: tuple[int, ...] = ()
    """The latest steps that were skipped."""
    skip_reason: str = ""
    scores: Scores = Scores()
    speed: Speed = Speed()

    @model_validator(mode="before")
    @classmethod
    def _with_stability(cls, stored: Any) -> Any:
        """Fills in `stability` for format 2, which stored only `losses`.

        Those show where a rise began, which is enough to keep the checkpoint before it.
        """
        if "stability" in stored or not isinstance(stored.get("losses"), dict):
            return stored
        losses = Losses.model_validate(stored["losses"])
        if losses.first is None or losses.recent is None:
            return stored
        level = losses.first if losses.best is None else min(losses.first, losses.best)
        is_high = losses.recent > level + DIVERGED_RISE
        if losses.above_since:
            healthy_step = losses.above_since - 1
        elif is_high:
            healthy_step = stored["since_step"]
        else:
            healthy_step = stored["since_step"] + max(0, losses.count - WINDOW_STEPS)
        stability = Stability(level=level, healthy_step=healthy_step, is_high=is_high)
        return stored | {"stability": stability}


def afresh(vitals: Vitals | None, step: int, *, same_data: bool = False) -> Vitals:
    """Starts a new summary after `step`. With `same_data`, later losses are still held to the healthy level so far."""
    before = vitals or Vitals()
    stability = before.stability.for_other_settings() if same_data else before.stability.for_other_data()
    return Vitals(since_step=step, seq_len=before.seq_len, losses=before.losses.afresh(), stability=stability)


def after_step(vitals: Vitals, row: StepRow, scale: Scale) -> Vitals:
    if row.seq_len != vitals.seq_len:  # Shorter rows have a higher loss.
        vitals = vitals.replace(
            seq_len=row.seq_len,
            losses=vitals.losses.afresh(),
            stability=vitals.stability.for_other_data(),
            scores=Scores(),
        )
    if row.loss is not None and row.targets:
        losses = vitals.losses.after(row.step, row.loss, warming=row.lr > vitals.lr)
        ends_window = losses.count % WINDOW_STEPS == 0
        stability = vitals.stability.after(row.step, losses.tail, losses.noise, scale, ends_window=ends_window)
        vitals = vitals.replace(losses=losses, stability=stability, lr=row.lr)
    is_scale_settling = row.skipped == "fp16 overflow" and row.step <= _SCALE_SETTLING_STEPS
    if row.skipped and not is_scale_settling:
        skips = (*vitals.skips, row.step)[-_REMEMBERED_SKIPS:]
        vitals = vitals.replace(skips=skips, skip_reason=row.skipped)
    return vitals


def after_chunk(vitals: Vitals, rows: Sequence[StepRow], machine: Machine, scale: Scale) -> Vitals:
    for row in rows:
        vitals = after_step(vitals, row, scale)
    timed = [row for row in rows if row.seq_len == vitals.seq_len]
    if len(timed) < _FEWEST_TIMED_STEPS:
        return vitals
    return vitals.replace(speed=_speed_after(vitals.speed, timed, machine))


def _speed_after(speed: Speed, rows: Sequence[StepRow], machine: Machine) -> Speed:
    settings = [*machine.model_dump(include=_SPEED_DEPENDS_ON).values(), rows[-1].seq_len]
    hardware = " ".join(str(setting) for setting in settings)
    if hardware != speed.hardware:
        speed = Speed(hardware=hardware)

    rate = median(row.tokens_per_second for row in rows)
    seconds = len(rows) * median(row.seconds for row in rows)
    speed = speed.replace(latest=rate)
    if rate < _SLOW_SHARE * speed.usual:
        return speed.replace(slow_since=speed.slow_since or rows[0].step, slow_seconds=speed.slow_seconds + seconds)
    total = speed.usual_seconds + seconds
    usual = speed.usual + (rate - speed.usual) * seconds / total if total else rate
    return speed.replace(usual=usual, usual_seconds=total, slow_since=None, slow_seconds=0.0)


def after_evaluation(vitals: Vitals, step: int, evaluation: Evaluation, text: str | None) -> Vitals:
    """Adds an evaluation. `step` must be the latest commit, so that the training loss is that of the same weights."""
    training = vitals.losses.recent
    if training is None or not math.isfinite(evaluation.loss):
        return vitals
    score = Score(step=step, validation=evaluation.loss, training=training, tokens=evaluation.tokens)
    scores = vitals.scores
    if text != scores.text or not scores.best or score.validation <= scores.best.validation:
        return vitals.replace(scores=Scores(text=text, best=score))
    since_best = (*scores.since_best, score)[-_REMEMBERED_SCORES:]
    return vitals.replace(scores=scores.replace(since_best=since_best))
