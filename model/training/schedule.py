"""The learning rate of a step, as a share of the peak."""

import math

from ...core.config import Schedule


def rate_factor(schedule: Schedule, step: int, total_steps: int) -> float:
    done = step - 1
    warmup = schedule.warmup_steps or int((schedule.warmup_ratio or 0) * total_steps)
    if done < warmup:
        return step / warmup
    floor = schedule.min_lr_ratio
    if schedule.name == "constant":
        return 1.0
    if schedule.name == "wsd":
        # Rounded first, since 1 - 0.9 is a little less than 0.1.
        start, shape = (max(warmup, int(round((1 - schedule.decay_ratio) * total_steps, 6))), schedule.decay_shape)
    else:
        start, shape = warmup, schedule.name
    progress = min(1.0, max(0, done - start) / max(total_steps - start, 1))
    remaining = 1 - progress if shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return floor + (1 - floor) * remaining
