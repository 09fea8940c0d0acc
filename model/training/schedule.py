"""The schedules of a run: the learning rate, dropout, and which steps join the weight average.

Each is a pure function of the step, so there is no scheduler state to save. Steps count from 1. If an amendment changes
the number of steps, a schedule would jump. The run's `Timeline` prevents that: it maps the real step to a position in
the schedule that goes on from where it stood.
"""

import math

import numpy as np

from ...core.config import Schedule, Train
from ...core.records import Clock, Timeline

UNAMENDED = Timeline()

# A share of the steps is rounded to this many decimals before it is used, since 1 - 0.9 is a little less than 0.1.
_STEP_DECIMALS = 6
# Far below any rate that a run uses. It is a power of two, so that dividing by it rounds nothing.
_LOW_PEAK = 2.0**-60


def read_clock(clock: Clock | None, step: int, total_steps: int) -> tuple[float, float]:
    """Returns a schedule's position after `step` and its length, both in the schedule's own steps."""
    if not clock:
        return step, total_steps
    if step <= clock.after_step:
        return clock.done * step / clock.after_step, clock.total
    share = (step - clock.after_step) / max(total_steps - clock.after_step, 1)
    return clock.done + (clock.total - clock.done) * share, clock.total


def lr_multiplier(schedule: Schedule, step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> float:
    """Returns the learning rate of `step`, as a share of the config's peak."""
    done, total = read_clock(timeline.rate, step - 1, total_steps)
    factor = _scheduled_factor(schedule, done, total, timeline)
    rewarmup = timeline.rewarmup
    if rewarmup:
        since = step - rewarmup.after_step
        if 0 < since < rewarmup.steps:
            ramp = rewarmup.from_ratio + (factor - rewarmup.from_ratio) * since / rewarmup.steps
            return min(factor, ramp)
    return factor


def _scheduled_factor(schedule: Schedule, done: float, total: float, timeline: Timeline) -> float:
    peak = timeline.peak
    floor = schedule.min_lr_ratio * peak
    anneal = timeline.anneal or schedule.anneal
    if anneal and done >= anneal.after_step:
        left = (total - done) / max(total - anneal.after_step, 1)
        return floor + (min(anneal.from_ratio, peak) - floor) * left
    warmup = warmup_length(schedule, total)
    if done < warmup:
        return min(peak, (done + 1) / warmup)
    if schedule.name == "constant":
        return peak
    start = decay_start(schedule, total)
    shape = schedule.decay_shape if schedule.name == "wsd" else schedule.name
    progress = min(1.0, max(0, done - start) / max(total - start, 1))
    remaining = 1 - progress if shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return floor + (peak - floor) * remaining


def peak_for(multiplier: float, schedule: Schedule, step: int, total_steps: int, timeline: Timeline) -> float:
    """Returns the `Timeline.peak` under which the highest rate from `step` on is `multiplier`."""
    # Under a peak this low, no warm-up or anneal is below it, and what is left of it is what the decay leaves.
    low = timeline.replace(peak=_LOW_PEAK, rewarmup=None)
    share_left = lr_multiplier(schedule, step, total_steps, low) / _LOW_PEAK
    return min(timeline.peak, multiplier / share_left) if share_left else timeline.peak


def warmup_length(schedule: Schedule, total: float) -> int:
    return schedule.warmup_steps or int((schedule.warmup_ratio or 0) * total)


def decay_start(schedule: Schedule, total: float) -> float:
    """Returns the number of steps after which the rate begins to fall, not counting an anneal."""
    if schedule.name == "constant":
        return math.inf
    warmup = warmup_length(schedule, total)
    if schedule.name != "wsd":
        return warmup
    stable_end = int(round((1 - schedule.decay_ratio) * total, _STEP_DECIMALS))
    return max(warmup, stable_end)


def progress_after(step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> float:
    """Returns the share of the run that is done. An amendment never makes it jump."""
    done, total = read_clock(timeline.progress, step, total_steps)
    return done / total


def dropout_at(train: Train, step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> float:
    """Interpolates between the values of `train.ffn_dropout`, which are spread evenly over the run."""
    done, total = read_clock(timeline.progress, step, total_steps)
    knots = np.linspace(1, max(total, 2), len(train.ffn_dropout))
    return float(np.interp(done, knots, train.ffn_dropout))


def is_averaged(train: Train, step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> bool | None:
    """Says whether the weights after this step join the average. It is None before the stretch that is averaged."""
    done, total = read_clock(timeline.rate, step, total_steps)
    average = train.average
    if not average or done <= round(total * (1 - average.last_ratio), _STEP_DECIMALS):
        return None
    return step % average.every_steps == 0 or step == total_steps
