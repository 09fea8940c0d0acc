"""Tells from the training loss alone when a run was last healthy, and whether it has diverged.

A loss may jump and heal, so a rise is not enough. The run has diverged once its loss has stayed above a limit for two
periods in a row, without falling clearly from the first to the second. Waiting costs only those steps, because the
last healthy checkpoint is kept meanwhile. Each step is judged as it comes, so chunks and kills change nothing.
"""

import math
from statistics import median
from typing import NamedTuple

from ...core.records import Record

WINDOW_STEPS = 10
"""The loss is judged by the median of this many steps, which passes over a spike of a step or two."""
DIVERGED_RISE = 1.5

# A small model that collapses to guessing rises by less than DIVERGED_RISE, so the limit is lower there.
_SHARE_OF_GAIN_LOST = 2 / 3
_SMALLEST_RISE = 0.5
_MOST_UNKNOWN_NOISE = 1.0

# A long run takes longer to heal, and can afford to wait.
_PERIOD_SHARE = 0.01
_SHORTEST_PERIOD_STEPS = 30
_LONGEST_PERIOD_STEPS = 500

# A rise is healing if a period leaves at most this share of it.
_HEALING_SHARE = 0.9


class Scale(NamedTuple):
    """What a run's loss and patience are measured against."""

    blind_loss: float
    """A uniform guess has this loss."""
    guessing_loss: float
    """Guessing each token by its frequency has this loss."""
    total_steps: int

    @property
    def period_windows(self) -> int:
        steps = min(max(_PERIOD_SHARE * self.total_steps, _SHORTEST_PERIOD_STEPS), _LONGEST_PERIOD_STEPS)
        return math.ceil(steps / WINDOW_STEPS)


def ordinary_rise(level: float, noise: float) -> float:
    """A sound run stays within this of its lowest loss. `noise` is the standard deviation of one step's loss."""
    return max(0.25, 0.1 * level, 3 * noise)


class Stability(Record):
    level: float | None = None
    """This is the healthy loss: the lowest median of a window, or until there is one, the loss of the first step."""
    is_measured: bool = False
    """`level` comes from a window."""
    noise: float = 0.0
    """This is the standard deviation of one step's loss, as of the last window below the limit."""
    healthy_step: int = 0
    """The weights after this step are the last that gave an ordinary loss."""
    is_high: bool = False
    """The median of the latest steps is above the limit."""
    high_windows: int = 0
    high_total: float = 0.0
    """The windows of the present period are counted and added up."""
    earlier_period: float | None = None
    """This is the mean loss of the period before, if that was above the limit too."""
    diverged_at: int | None = None

    def for_other_settings(self) -> "Stability":
        """A rise gets two more periods to heal in."""
        return self.replace(high_windows=0, high_total=0.0, earlier_period=None, diverged_at=None)

    def for_other_data(self) -> "Stability":
        """Harder text has a higher loss, so the next step sets the level. That excuses no rise that has begun."""
        if self.is_high:
            return self.for_other_settings()
        return Stability(noise=self.noise, healthy_step=self.healthy_step)

    def after(
        self, step: int, tail: tuple[float, ...], noise: float, scale: Scale, *, ends_window: bool
    ) -> "Stability":
        """`tail` has the latest losses, and ends with that of `step`. `noise` is the present estimate."""
        level = tail[-1] if self.level is None else self.level
        recent = median(tail)
        is_high = recent > level + self._allowed_rise(level, noise, scale)
        stability = self.replace(level=level, is_high=is_high)
        if max(tail[-1], recent) <= level + ordinary_rise(level, self.noise):
            # A step's loss comes from the weights before its update.
            stability = stability.replace(healthy_step=step - 1)

        if ends_window and is_high:
            stability = stability._after_high_window(step, recent, scale)
        elif ends_window:
            lowest = min(level, recent) if self.is_measured else recent
            stability = stability.for_other_settings().replace(level=lowest, is_measured=True, noise=noise)

        has_no_time_to_heal = step == scale.total_steps and len(tail) >= WINDOW_STEPS // 2
        if is_high and has_no_time_to_heal:
            return stability.replace(diverged_at=stability.diverged_at or step)
        return stability

    def _allowed_rise(self, level: float, noise: float, scale: Scale) -> float:
        most_of_the_gain = max(_SHARE_OF_GAIN_LOST * (scale.guessing_loss - level), _SMALLEST_RISE)
        rise = min(max(DIVERGED_RISE, level / 2), most_of_the_gain)
        if not self.is_measured:
            # The first step may have been lucky. The noise since then may be that of a divergence, so it is capped.
            rise = max(rise, min(3 * noise, _MOST_UNKNOWN_NOISE))
        return max(rise, 3 * self.noise)

    def _after_high_window(self, step: int, loss: float, scale: Scale) -> "Stability":
        assert self.level is not None
        windows = self.high_windows + 1
        total = self.high_total + loss
        if windows < scale.period_windows:
            return self.replace(high_windows=windows, high_total=total)

        period = total / windows
        stability = self.replace(high_windows=0, high_total=0.0, earlier_period=period)
        if self.earlier_period is None:
            return stability
        # A loss that is still worse than a blind guess may fall fast, but only because the learning rate does.
        is_worse_than_blind = loss > max(scale.blind_loss, self.level) + 1
        is_falling = period - self.level <= _HEALING_SHARE * (self.earlier_period - self.level)
        is_healing = is_falling and not is_worse_than_blind
        return stability if is_healing else stability.replace(diverged_at=self.diverged_at or step)
