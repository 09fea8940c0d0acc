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
FEWEST_JUDGED_STEPS = WINDOW_STEPS // 2
"""The median of fewer steps than this is too noisy to judge by."""
DIVERGED_RISE = 1.5
"""A rise of this many nats multiplies the perplexity by 4.5, which is far beyond a sound run's ups and downs."""
CLEAR_EXCESS = 1
"""A loss that is this many nats above a blind guess, or above the first loss, is not there by chance."""

# A rise of up to this many standard deviations of a step's loss is noise.
_NOISE_SIGMAS = 3
# A sound run also drifts with its data, by up to this many nats or this share of its loss.
_ORDINARY_RISE = 0.25
_ORDINARY_RISE_SHARE = 0.1

# A small model that collapses to guessing rises by less than DIVERGED_RISE. So the limit is also passed when the run
# loses this share of what it had gained over guessing, as long as that is at least the smallest rise.
_SHARE_OF_GAIN_LOST = 2 / 3
_SMALLEST_RISE = 0.5
# Before the first healthy window, what looks like noise may be a divergence. So it excuses a rise of at most this.
_LARGEST_EARLY_NOISE_RISE = 1.0

# A period is this share of the run, within these bounds. A long run takes longer to heal, and can afford to wait.
_PERIOD_SHARE = 0.01
_SHORTEST_PERIOD_STEPS = 30
_LONGEST_PERIOD_STEPS = 500

# A rise is healing if a period leaves at most this share of it.
_HEALING_SHARE = 0.9


class Scale(NamedTuple):
    """The reference losses and the length of a run, against which its loss is judged."""

    blind_loss: float
    """The loss of a uniform guess over the vocabulary."""
    guessing_loss: float
    """The loss of guessing each token by its frequency."""
    total_steps: int

    @property
    def period_windows(self) -> int:
        steps = min(max(_PERIOD_SHARE * self.total_steps, _SHORTEST_PERIOD_STEPS), _LONGEST_PERIOD_STEPS)
        return math.ceil(steps / WINDOW_STEPS)


def ordinary_rise(level: float, noise: float) -> float:
    """Returns how far a sound run may be above its lowest loss. `noise` is the standard deviation of a step's loss."""
    return max(_ORDINARY_RISE, _ORDINARY_RISE_SHARE * level, _NOISE_SIGMAS * noise)


def large_rise(level: float) -> float:
    """Returns the rise above `level` that suggests a divergence. A high loss needs a larger one."""
    return max(DIVERGED_RISE, level / 2)


class Stability(Record):
    """The state of the judgement, which each step updates. It is stored in every ledger entry."""

    level: float | None = None
    """The healthy loss: the lowest median of a window, or until there is one, the loss of the first step."""
    is_measured: bool = False
    """Whether `level` comes from a window, and not from a single step."""
    noise: float = 0.0
    """The standard deviation of one step's loss, as of the last window below the limit."""
    healthy_step: int = 0
    """The weights after this step are the last that gave an ordinary loss."""
    is_high: bool = False
    """Whether the median of the latest steps is above the limit."""
    high_windows: int = 0
    """Number of windows so far in the present period above the limit."""
    high_total: float = 0.0
    """The sum of those windows' losses."""
    earlier_period: float | None = None
    """The mean loss of the period before, if that was above the limit too."""
    diverged_at: int | None = None

    def for_other_settings(self) -> "Stability":
        """Starts the periods again, so that a rise gets two more in which to heal."""
        return self.replace(high_windows=0, high_total=0.0, earlier_period=None, diverged_at=None)

    def for_other_data(self) -> "Stability":
        """Lets the next step set a new level, since harder text has a higher loss.

        If the loss is already high, the level stays: a change of data does not excuse a rise that began before it.
        """
        if self.is_high:
            return self.for_other_settings()
        return Stability(noise=self.noise, healthy_step=self.healthy_step)

    def after(
        self, step: int, tail: tuple[float, ...], noise: float, scale: Scale, *, ends_window: bool
    ) -> "Stability":
        """Judges one step. `tail` has the latest losses, ending with its own. `noise` is the present estimate."""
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

        has_no_time_to_heal = step == scale.total_steps and len(tail) >= FEWEST_JUDGED_STEPS
        if is_high and has_no_time_to_heal:
            return stability.replace(diverged_at=stability.diverged_at or step)
        return stability

    def _allowed_rise(self, level: float, noise: float, scale: Scale) -> float:
        most_of_the_gain = max(_SHARE_OF_GAIN_LOST * (scale.guessing_loss - level), _SMALLEST_RISE)
        rise = min(large_rise(level), most_of_the_gain)
        if not self.is_measured:
            # The level is that of a single step, which may have been lucky.
            rise = max(rise, min(_NOISE_SIGMAS * noise, _LARGEST_EARLY_NOISE_RISE))
        return max(rise, _NOISE_SIGMAS * self.noise)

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
        is_worse_than_blind = loss > max(scale.blind_loss, self.level) + CLEAR_EXCESS
        is_falling = period - self.level <= _HEALING_SHARE * (self.earlier_period - self.level)
        if is_falling and not is_worse_than_blind:
            return stability
        return stability.replace(diverged_at=self.diverged_at or step)
