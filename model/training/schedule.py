"""What changes over a run, each as a pure function of the step."""

import math

import numpy as np

from ...core.config import Schedule, Train


def rate_factor(schedule: Schedule, step: int, total_steps: int) -> float:
    """The learning rate, as a share of the peak."""
    done, floor = step - 1, schedule.min_lr_ratio
    if (anneal := schedule.anneal) and done >= anneal.after_step:
        left = (total_steps - done) / max(total_steps - anneal.after_step, 1)
        return floor + (anneal.from_ratio - floor) * left
    warmup = schedule.warmup_steps or int((schedule.warmup_ratio or 0) * total_steps)
    if done < warmup:
        return step / warmup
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


def dropout_at(train: Train, step: int, total_steps: int) -> float:
    rates = train.ffn_dropout
    return float(np.interp(step, np.linspace(1, max(total_steps, 2), len(rates)), rates))


def is_averaged(train: Train, step: int, total_steps: int) -> bool | None:
    """Whether the weights after this step join the average. None before the stretch that is averaged."""
    if not (average := train.average) or step <= round(total_steps * (1 - average.last_ratio), 6):
        return None
    return step % average.every_steps == 0 or step == total_steps
