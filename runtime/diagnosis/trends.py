"""Finds the steps whose loss is far above the trend of their neighbours. These are pure functions.

The trend is a running median, which follows a falling loss exactly and passes over a short spike. A long rise would
carry the median along and hide itself. So where the median is well above its lowest value so far, the trend stays at
that lowest value. Other data or another length of rows has another loss, and the lowest value starts afresh there.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...monitoring.causes import EASY_SHARE
from ...storage.run.health_summary import CLEAR_EXCESS, STEADY_SHARE, WINDOW_STEPS, large_rise, noise_of, ordinary_rise
from .results import BadSteps, Trouble

Floats = NDArray[np.float64]

# A step is a spike if it is this many standard deviations above the trend. Noise does that once in millions of steps.
_SPIKE_SIGMAS = 5
# With a large batch the noise is tiny, and a rise of fewer nats than this still means nothing.
_SMALLEST_SPIKE = 0.1
# Bad steps with no more than this many ordinary ones between them are one stretch.
_LONGEST_GAP = 3


class Losses(NamedTuple):
    """The columns of some steps, in their order."""

    steps: NDArray[np.int64]
    losses: Floats
    """Infinite where the loss was not finite, and NaN where the step had no target."""
    skipped: dict[int, str]
    """The reason for each step that was skipped."""

    def between(self, after_step: int, last_step: int) -> "Losses":
        is_inside = (self.steps > after_step) & (self.steps <= last_step)
        skipped = {step: reason for step, reason in self.skipped.items() if after_step < step <= last_step}
        return Losses(self.steps[is_inside], self.losses[is_inside], skipped)

    @classmethod
    def join(cls, parts: Sequence["Losses"]) -> "Losses":
        return cls(
            np.concatenate([np.zeros(0, np.int64), *(part.steps for part in parts)]),
            np.concatenate([np.zeros(0), *(part.losses for part in parts)]),
            {step: reason for part in parts for step, reason in part.skipped.items()},
        )


class Trend:
    def __init__(self, losses: Losses, new_levels: Collection[int], divergence: range | None) -> None:
        """The loss may take another level after each step of `new_levels`. The run itself has found `divergence`."""
        self._steps, self._losses, self._skipped = losses
        self._divergence = divergence
        finite = np.flatnonzero(np.isfinite(self._losses))
        sound = self._losses[finite[self._steps[finite] < divergence[0]] if divergence else finite]
        # Where the steps are too few to measure the noise, only a clear excess is a spike.
        self.noise = noise_of(sound.tolist()) if len(sound) >= WINDOW_STEPS else CLEAR_EXCESS / _SPIKE_SIGMAS
        self._trend = np.full(len(self._steps), np.nan)
        self._has_risen = np.zeros(len(self._steps), bool)
        lowest = math.inf
        for piece in np.split(finite, np.searchsorted(self._steps[finite], sorted(new_levels), side="right")):
            if len(piece):
                self._trend[piece], self._has_risen[piece] = _trend_of(self._losses[piece], self.noise, lowest)
                # A change of data does not excuse a rise that began before it.
                lowest = self._trend[piece[-1]] if self._has_risen[piece[-1]] else math.inf
        if len(finite):
            self._trend = np.interp(self._steps, self._steps[finite], self._trend[finite])
        self.troubles = list(self._find_troubles())
        """Every stretch of bad steps, in the order of the steps."""

    def at(self, step: int) -> float | None:
        """Beyond the steps that have a loss, it is that of the nearest one."""
        if not len(self._steps):
            return None
        trend = self._trend[min(int(np.searchsorted(self._steps, step)), len(self._steps) - 1)]
        return None if math.isnan(trend) else float(trend)

    def trouble_at(self, step: int) -> BadSteps | None:
        return next((each for each in self.troubles if each.first_step <= step <= each.last_step), None)

    def highest_ordinary_steps(self, after_step: int, count: int) -> list[BadSteps]:
        excess = np.nan_to_num(self._losses - self._trend, nan=0.0)
        excess[self._steps <= after_step] = 0
        for trouble in self.troubles:
            excess[slice(*np.searchsorted(self._steps, (trouble.first_step, trouble.last_step + 1)))] = 0
        highest = [int(self._steps[place]) for place in np.argsort(-excess)[:count] if excess[place] > 0]
        return [self._described(step, step).replace(kind="ordinary") for step in highest]

    def _find_troubles(self) -> Iterator[BadSteps]:
        excess = self._losses - self._trend
        # The median rises a step or two before the loss does, and falls as late. So a rise is cut to its high steps.
        is_bad = self._has_risen.copy()
        for first, stop in np.flatnonzero(np.diff(is_bad, prepend=False, append=False)).reshape(-1, 2):
            high = np.flatnonzero(excess[first:stop] > ordinary_rise(self._trend[first], self.noise)) + first
            is_bad[first:stop] = False
            if len(high):
                is_bad[high[0] : high[-1] + 1] = True
        is_bad |= np.isinf(self._losses) | (excess > max(_SPIKE_SIGMAS * self.noise, _SMALLEST_SPIKE))
        bad = {*self._steps[is_bad].tolist(), *self._skipped, *(self._divergence or ())}
        stretches: list[list[int]] = []
        for step in sorted(bad):
            if stretches and step - stretches[-1][1] <= _LONGEST_GAP + 1:
                stretches[-1][1] = step
            else:
                stretches.append([step, step])
        return itertools.starmap(self._described, stretches)

    def _described(self, first_step: int, last_step: int) -> BadSteps:
        inside = slice(*np.searchsorted(self._steps, (first_step, last_step + 1)))
        losses = self._losses[inside]
        finite = losses[np.isfinite(losses)]
        reasons = [self._skipped[step] for step in range(first_step, last_step + 1) if step in self._skipped]
        trend = self.at(first_step)
        healed = bool(len(self._steps) and self._steps[-1] > last_step + _LONGEST_GAP)
        is_long = last_step - first_step + 1 >= WINDOW_STEPS
        is_large = trend is not None and len(finite) > 0 and np.median(finite) > trend + large_rise(trend)
        kind: Trouble = "rise" if is_long else "spike"
        is_known = self._divergence and first_step <= self._divergence[0] <= last_step
        if is_known or (is_long and is_large and not healed):
            kind = "divergence"
        elif len(reasons) == last_step - first_step + 1:
            kind = "skipped"
        return BadSteps(
            first_step=first_step,
            last_step=last_step,
            kind=kind,
            loss=float(finite.max()) if len(finite) else None,
            trend=trend,
            non_finite=int(np.isinf(losses).sum()),
            skipped=len(reasons),
            skip_reason=reasons[0] if reasons else None,
            healed=healed,
        )


def _trend_of(losses: Floats, noise: float, lowest_before: float) -> tuple[Floats, NDArray[np.bool_]]:
    """Returns the trend of finite losses, and whether each is in a lasting rise."""
    medians = _without_easy_stretches(_running_medians(losses))
    # The first medians are of very few steps, which may have been lucky. But the loss may also blow up at once.
    settled = medians.copy()
    settled[:WINDOW_STEPS] = np.minimum(medians[:WINDOW_STEPS].max(), losses[0] + CLEAR_EXCESS)
    lowest = np.minimum(np.minimum.accumulate(settled), lowest_before)
    has_risen = medians > lowest + np.vectorize(ordinary_rise)(lowest, noise)
    return np.where(has_risen, lowest, medians), has_risen


def _without_easy_stretches(medians: Floats) -> Floats:
    """Bridges each stretch in which a steady loss plunged and came back, or all that follows would seem to be high."""
    medians = medians.copy()
    reach = WINDOW_STEPS
    while True:
        lowest = np.minimum.accumulate(medians)
        before = lowest[reach : -2 * reach]
        is_steady = before >= STEADY_SHARE * lowest[: -3 * reach]
        plunges = np.flatnonzero(is_steady & (medians[3 * reach :] < EASY_SHARE * before))
        if not len(plunges):
            return medians
        level = before[plunges[0]]
        bottom = plunges[0] + 3 * reach
        returns = np.flatnonzero(medians[bottom:] >= STEADY_SHARE * level)
        if not len(returns):
            return medians
        stretch = slice(bottom - 2 * reach, bottom + returns[0])
        medians[stretch] = np.maximum(medians[stretch], level)


def _running_medians(losses: Floats) -> Floats:
    """Each step is in the middle of its window, or the first steps of a run would all be above their trend.

    The last steps share one window instead, so that a spike at the very end shows.
    """
    reach = WINDOW_STEPS
    medians = np.empty(len(losses))
    if len(losses) > 2 * reach:
        medians[reach:-reach] = np.median(sliding_window_view(losses, 2 * reach + 1), axis=1)
    medians[-reach:] = np.median(losses[-reach:])
    for place in range(min(reach, (len(losses) + 1) // 2)):
        medians[place] = np.median(losses[: 2 * place + 1])
    return medians


def severity(trouble: BadSteps) -> tuple[bool, bool, bool, float]:
    """Divergences are worst, then losses that are not finite, and then those furthest above their trend."""
    excess = 0.0 if trouble.loss is None or trouble.trend is None else trouble.loss - trouble.trend
    return trouble.kind == "divergence", trouble.non_finite > 0, trouble.kind != "ordinary", excess
