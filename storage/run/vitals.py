"""A summary of a run's history that has a fixed size, so that its health is known from the newest entry alone.

Each commit and evaluation is folded in. An amendment starts it afresh, since what follows is not comparable.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

from pydantic import model_validator

from ...core.records import Evaluation, Machine, Record, StepRow
from .stability import DIVERGED_RISE, WINDOW_STEPS, Scale, Stability, ordinary_rise

SLOW_SHARE = 0.6

_NOISE_MEMORY = 20
_MEDIAN_GAP_IN_SIGMAS = 0.954  # Half of all pairs of normal values are this close.
_SKIPS = 10
_SCALE_SETTLING_STEPS = 50
_HARDWARE = {"device_name", "processes", "precision", "threads", "compile", "parallel"}
_HARDWARE |= {"activation_checkpointing", "micro_batch_rows", "deterministic"}


class Losses(Record):
    """The training loss, as the medians of windows of steps. A median passes over a spike of a step or two."""

    count: int = 0
    first: float | None = None
    tail: tuple[float, ...] = ()
    """These are the losses of the latest steps."""
    noise: float = 0.0
    """This is the standard deviation of one step's loss, while the run was sound."""
    worst: float = 0.0
    best: float | None = None
    best_step: int = 0
    """The loss last made a gain that counts at this step."""
    above_since: int | None = None
    """Every window from this step on has been well above `best`."""
    windows_above: int = 0

    @property
    def recent(self) -> float | None:
        return median(self.tail) if self.tail else None

    def afresh(self) -> "Losses":
        """A run that has diverged does not get a new start to compare itself with."""
        has_risen = self.first is not None and (self.recent or 0) > self.first + 1
        return Losses(first=self.first if has_risen else None)

    def after(self, step: int, loss: float, *, warming: bool) -> "Losses":
        tail = (*self.tail, round(loss, 4))[-WINDOW_STEPS:]
        losses = self.replace(count=self.count + 1, first=tail[0] if self.first is None else self.first, tail=tail)
        if losses.count % WINDOW_STEPS:
            return losses
        return losses.replace(worst=max(self.worst, median(tail)))._after_window(step, warming)

    def _after_window(self, step: int, warming: bool) -> "Losses":
        level, windows = median(self.tail), self.count // WINDOW_STEPS
        # A trained model's loss rises while its learning rate does.
        best = None if warming and level < (self.first or 0) + DIVERGED_RISE else self.best
        # The lowest of very many windows is about two deviations below their usual level.
        if best is not None and level > best + ordinary_rise(best, self.noise):
            since = self.above_since or step - WINDOW_STEPS + 1
            return self.replace(above_since=since, windows_above=self.windows_above + 1)
        spread = median(abs(later - earlier) for earlier, later in pairwise(self.tail)) / _MEDIAN_GAP_IN_SIGMAS
        noise = round(self.noise + (spread - self.noise) / min(windows, _NOISE_MEMORY), 4)
        losses = self.replace(noise=noise, above_since=None, windows_above=0)
        return losses.replace(best=level, best_step=step) if best is None or level < best - 0.01 else losses


class Score(Record):
    step: int
    validation: float
    training: float
    tokens: int


class Scores(Record):
    text: str | None = None
    """Losses on different validation texts are never compared."""
    best: Score | None = None
    since_best: tuple[Score, ...] = ()
    """These are the latest two."""


class Speed(Record):
    """Tokens a second, on one kind of hardware and one length of row."""

    hardware: str = ""
    usual: float = 0.0
    usual_seconds: float = 0.0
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
    """These are the latest steps that were skipped."""
    skip_reason: str = ""
    scores: Scores = Scores()
    speed: Speed = Speed()

    @model_validator(mode="before")
    @classmethod
    def _with_stability(cls, stored: Any) -> Any:
        """Format 2 has only the windows. They show where a rise began, so the checkpoint before it is kept."""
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
    """With `same_data`, the losses that follow are still held to the healthy level of those before."""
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
    if row.skipped and not (row.skipped == "fp16 overflow" and row.step <= _SCALE_SETTLING_STEPS):
        vitals = vitals.replace(skips=(*vitals.skips, row.step)[-_SKIPS:], skip_reason=row.skipped)
    return vitals


def after_chunk(vitals: Vitals, rows: Sequence[StepRow], machine: Machine, scale: Scale) -> Vitals:
    for row in rows:
        vitals = after_step(vitals, row, scale)
    timed = [row for row in rows if row.seq_len == vitals.seq_len]
    # In a chunk of a few steps, even the median may be one that compiled.
    return vitals.replace(speed=_speed_after(vitals.speed, timed, machine)) if len(timed) >= 3 else vitals


def _speed_after(speed: Speed, rows: Sequence[StepRow], machine: Machine) -> Speed:
    hardware = " ".join(map(str, [*machine.model_dump(include=_HARDWARE).values(), rows[-1].seq_len]))
    rate = median(row.tokens_per_second for row in rows)
    seconds = len(rows) * median(row.seconds for row in rows)
    speed = (speed if hardware == speed.hardware else Speed(hardware=hardware)).replace(latest=rate)
    if rate < SLOW_SHARE * speed.usual:
        return speed.replace(slow_since=speed.slow_since or rows[0].step, slow_seconds=speed.slow_seconds + seconds)
    total = speed.usual_seconds + seconds
    usual = speed.usual + (rate - speed.usual) * seconds / total if total else rate
    return speed.replace(usual=usual, usual_seconds=total, slow_since=None, slow_seconds=0.0)


def after_evaluation(vitals: Vitals, step: int, evaluation: Evaluation, text: str | None) -> Vitals:
    """`step` is the latest that is committed, so the training loss is that of the same weights."""
    if (training := vitals.losses.recent) is None or not math.isfinite(evaluation.loss):
        return vitals
    score, scores = (
        Score(step=step, validation=evaluation.loss, training=training, tokens=evaluation.tokens),
        vitals.scores,
    )
    if text != scores.text or not scores.best or score.validation <= scores.best.validation:
        return vitals.replace(scores=Scores(text=text, best=score))
    return vitals.replace(scores=scores.replace(since_best=(*scores.since_best, score)[-2:]))
