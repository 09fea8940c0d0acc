"""Decides whether a step is applied or skipped, and adjusts the fp16 loss scale.

A step is skipped if its loss or gradient norm is not finite or, with `train.spike_sigmas`, far above its running mean.
The decision depends only on `StepState`, which is checkpointed, so a resume decides the same.

The rule is written twice, and the two must agree. `will_skip` and `next_loss_scale` work on device tensors, so that the
optimizer step can be queued without a wait. `check_step` works on floats once the host has read them, and updates the
state.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...core.config import Train
from ...core.records import RunningMoments, StepState

# The running mean and variance cover about this many steps, so that they follow the loss as it falls.
_MEMORY_STEPS = 50
# With fewer steps than this, the variance is too uncertain to call anything a spike.
_STEPS_BEFORE_JUDGING = 20
# The loss scale doubles after this many good steps. Probing for a higher scale so costs one step in a thousand at most.
_SCALE_GROWTH_STEPS = 1000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def will_skip(state: StepState, train: Train, loss: Tensor, grad_norm: Tensor) -> Tensor:
    """Computes on the device whether `check_step` will skip this step."""
    sigmas = _spike_sigmas(state, train)
    loss_is_fine = loss.isfinite() & (loss <= _spike_limit(state.loss, sigmas))
    norm_is_fine = grad_norm.isfinite() & (grad_norm <= _spike_limit(state.grad_norm, sigmas))
    return ~(loss_is_fine & norm_is_fine)


def next_loss_scale(state: StepState, loss: Tensor, grad_norm: Tensor, skip: Tensor) -> Tensor:
    """Computes on the device the loss scale that `check_step` will choose for the next step."""
    overflowed = loss.isfinite() & ~grad_norm.isfinite() & (state.loss_scale > 1)
    growth = 2.0 if state.steps_at_scale + 1 == _SCALE_GROWTH_STEPS else 1.0
    return state.loss_scale * torch.where(overflowed, 0.5, torch.where(skip, 1.0, growth))


def check_step(
    state: StepState, train: Train, loss: float, grad_norm: float, *, scaled: bool
) -> tuple[StepState, str | None]:
    """Returns the next state, and the reason to skip this step if there is one. `scaled` is true under fp16."""
    if scaled and math.isfinite(loss) and not math.isfinite(grad_norm) and state.loss_scale > 1:
        # This is how the scale finds its level, so it does not count towards divergence.
        return state.replace(loss_scale=state.loss_scale / 2, steps_at_scale=0), "fp16 overflow"
    reason = _skip_reason(state, _spike_sigmas(state, train), loss, grad_norm)
    if math.isfinite(loss) and math.isfinite(grad_norm):
        state = state.replace(
            loss=_moments_after_step(state.loss, loss, train.spike_sigmas, applied=not reason),
            grad_norm=_moments_after_step(state.grad_norm, grad_norm, train.spike_sigmas, applied=not reason),
        )
    if reason:
        return state.replace(skipped_in_a_row=state.skipped_in_a_row + 1), reason
    if scaled:
        doublings, steps_at_scale = divmod(state.steps_at_scale + 1, _SCALE_GROWTH_STEPS)
        state = state.replace(loss_scale=state.loss_scale * 2**doublings, steps_at_scale=steps_at_scale)
    return state.replace(skipped_in_a_row=0), None


def _spike_sigmas(state: StepState, train: Train) -> float | None:
    """Returns `train.spike_sigmas`, or None if this step must not be skipped as a spike.

    Several spikes in a row are a new level, as after a change of data. Skipping on would fail the run at
    `train.max_skipped_steps`, so the new level is accepted halfway there.
    """
    is_new_level = state.skipped_in_a_row >= max(1, train.max_skipped_steps // 2)
    return None if is_new_level else train.spike_sigmas


def _skip_reason(state: StepState, sigmas: float | None, loss: float, grad_norm: float) -> str | None:
    for name, value, moments in (("loss", loss, state.loss), ("gradient", grad_norm, state.grad_norm)):
        if not math.isfinite(value):
            return f"non-finite {name}"
        if value > _spike_limit(moments, sigmas):
            return f"{name} spike"
    return None


def _spike_limit(moments: RunningMoments, sigmas: float | None) -> float:
    """Returns the largest value that is no spike."""
    if not sigmas or moments.count < _STEPS_BEFORE_JUDGING:
        return math.inf
    limit = moments.mean + sigmas * math.sqrt(moments.variance)
    # The device compares in fp32, so the host must use the same rounded limit.
    return float(np.float32(min(limit, _FLOAT32_MAX)))


def _moments_after_step(
    moments: RunningMoments, value: float, sigmas: float | None, *, applied: bool
) -> RunningMoments:
    limit = _spike_limit(moments, sigmas)
    if applied and value > limit:
        # A new level was accepted, and the statistics of the old one say nothing about it.
        return _add_sample(RunningMoments(), value)
    # A skipped step counts too, but only up to the limit, so that one huge spike does not hide the next.
    return _add_sample(moments, min(value, limit))


def _add_sample(moments: RunningMoments, value: float) -> RunningMoments:
    """The first samples have equal weights. After `_MEMORY_STEPS`, this is an exponential moving average."""
    weight = 1 / min(moments.count + 1, _MEMORY_STEPS)
    distance = value - moments.mean
    return RunningMoments(
        count=moments.count + 1,
        mean=moments.mean + weight * distance,
        variance=(1 - weight) * (moments.variance + weight * distance**2),
    )
