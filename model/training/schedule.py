"""What changes over a run, each as a pure function of the step."""

import math

import numpy as np

from ...core.config import Schedule, Train
from ...core.records import Clock, Timeline

UNAMENDED = Timeline()


def read_clock(clock: Clock | None, step: int, total_steps: int) -> tuple[float, float]:
    """The steps that a schedule has done after `step`, and its total."""
    if not clock:
        return step, total_steps
    if step <= clock.after_step:
        return clock.done * step / clock.after_step, clock.total
    share = (step - clock.after_step) / max(total_steps - clock.after_step, 1)
    return clock.done + (clock.total - clock.done) * share, clock.total


def lr_multiplier(schedule: Schedule, step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> float:
    """The learning rate, as a share of the peak."""
    factor = _scheduled(schedule, *read_clock(timeline.rate, step - 1, total_steps))
    if (rewarmup := timeline.rewarmup) and 0 < (since := step - rewarmup.after_step) < rewarmup.steps:
        return min(factor, rewarmup.from_ratio + (factor - rewarmup.from_ratio) * since / rewarmup.steps)
    return factor


def _scheduled(schedule: Schedule, done: float, total: float) -> float:
    floor = schedule.min_lr_ratio
    if (anneal := schedule.anneal) and done >= anneal.after_step:
        left = (total - done) / max(total - anneal.after_step, 1)
        return floor + (anneal.from_ratio - floor) * left
    if done < (warmup := warmup_length(schedule, total)):
        return min(1.0, (done + 1) / warmup)
    if schedule.name == "constant":
        return 1.0
    start, shape = decay_start(schedule, total), schedule.decay_shape if schedule.name == "wsd" else schedule.name
    progress = min(1.0, max(0, done - start) / max(total - start, 1))
    remaining = 1 - progress if shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return floor + (1 - floor) * remaining


def warmup_length(schedule: Schedule, total: float) -> int:
    return schedule.warmup_steps or int((schedule.warmup_ratio or 0) * total)


def decay_start(schedule: Schedule, total: float) -> float:
    """The steps that are done when the rate begins to fall, not counting an anneal."""
    if schedule.name == "constant":
        return math.inf
    # Rounded first, since 1 - 0.9 is a little less than 0.1.
    stable = int(round((1 - schedule.decay_ratio) * total, 6)) if schedule.name == "wsd" else 0
    return max(warmup_length(schedule, total), stable)


def progress_after(step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> float:
    """The share of the run that is done. An amendment never moves it."""
    done, total = read_clock(timeline.progress, step, total_steps)
    return done / total


def dropout_at(train: Train, step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> float:
    done, total = read_clock(timeline.progress, step, total_steps)
    return float(np.interp(done, np.linspace(1, max(total, 2), len(train.ffn_dropout)), train.ffn_dropout))


def is_averaged(train: Train, step: int, total_steps: int, timeline: Timeline = UNAMENDED) -> bool | None:
    """Says whether the weights after this step join the average. It is None before the stretch that is averaged."""
    done, total = read_clock(timeline.rate, step, total_steps)
    if not (average := train.average) or done <= round(total * (1 - average.last_ratio), 6):
        return None
    return step % average.every_steps == 0 or step == total_steps
