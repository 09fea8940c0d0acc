"""Decides whether a step is applied. A pure function of the steps before it, so a resume decides the same."""

import math

import numpy as np
import torch
from torch import Tensor

from ...core.config import Train
from ...core.records import RunningMoments, StepState

_MEMORY_STEPS = 50
_STEPS_BEFORE_JUDGING = 20
_SCALE_GROWTH_STEPS = 1000
_LARGEST = float(np.finfo(np.float32).max)


def will_skip(state: StepState, train: Train, loss: Tensor, grad_norm: Tensor) -> Tensor:
    """Foresees whether `check_step` will give a reason. The device does this, so that it need not wait for the host."""
    loss_is_fine, norm_is_fine = (
        value.isfinite() & (value <= _limit(recent, _sigmas(state, train)))
        for value, recent in ((loss, state.loss), (grad_norm, state.grad_norm))
    )
    return ~(loss_is_fine & norm_is_fine)


def next_loss_scale(state: StepState, loss: Tensor, grad_norm: Tensor, skip: Tensor) -> Tensor:
    """Foresees the scale that `check_step` will come to, so that the next step can be queued before this is read."""
    overflowed = loss.isfinite() & ~grad_norm.isfinite() & (state.loss_scale > 1)
    growth = 2.0 if state.steps_at_scale + 1 == _SCALE_GROWTH_STEPS else 1.0
    return state.loss_scale * torch.where(overflowed, 0.5, torch.where(skip, 1.0, growth))


def check_step(
    state: StepState, train: Train, loss: float, grad_norm: float, *, scaled: bool
) -> tuple[StepState, str | None]:
    """The next state, and the reason to skip this step if there is one. `scaled` is true under fp16."""
    if scaled and math.isfinite(loss) and not math.isfinite(grad_norm) and state.loss_scale > 1:
        # This is how the scale finds its level, so it does not count towards divergence.
        return state.replace(loss_scale=state.loss_scale / 2, steps_at_scale=0), "fp16 overflow"
    reason = _fault(state, _sigmas(state, train), loss, grad_norm)
    if math.isfinite(loss) and math.isfinite(grad_norm):
        state = state.replace(
            loss=_following(state.loss, loss, train.spike_sigmas, applied=not reason),
            grad_norm=_following(state.grad_norm, grad_norm, train.spike_sigmas, applied=not reason),
        )
    if reason:
        return state.replace(skipped_in_a_row=state.skipped_in_a_row + 1), reason
    if scaled:
        grown, steps = divmod(state.steps_at_scale + 1, _SCALE_GROWTH_STEPS)
        state = state.replace(loss_scale=state.loss_scale * 2**grown, steps_at_scale=steps)
    return state.replace(skipped_in_a_row=0), None


def _sigmas(state: StepState, train: Train) -> float | None:
    """Spikes that come one after another are a new level, such as other data has. Skipping more would fail the run."""
    is_new_level = state.skipped_in_a_row >= max(1, train.max_skipped_steps // 2)
    return None if is_new_level else train.spike_sigmas


def _fault(state: StepState, sigmas: float | None, loss: float, grad_norm: float) -> str | None:
    for name, value, recent in (("loss", loss, state.loss), ("gradient", grad_norm, state.grad_norm)):
        if not math.isfinite(value):
            return f"non-finite {name}"
        if value > _limit(recent, sigmas):
            return f"{name} spike"
    return None


def _limit(recent: RunningMoments, sigmas: float | None) -> float:
    """The limit is rounded to fp32, in which the device compares."""
    if not sigmas or recent.count < _STEPS_BEFORE_JUDGING:
        return math.inf
    return float(np.float32(min(recent.mean + sigmas * math.sqrt(recent.variance), _LARGEST)))


def _following(moments: RunningMoments, value: float, sigmas: float | None, *, applied: bool) -> RunningMoments:
    """A skipped step counts too, but only up to the limit, so that one huge spike does not hide the next."""
    limit = _limit(moments, sigmas)
    if applied and value > limit:  # The statistics of the old level say nothing about the new one.
        return _including(RunningMoments(), value)
    return _including(moments, min(value, limit))


def _including(moments: RunningMoments, value: float) -> RunningMoments:
    weight = 1 / min(moments.count + 1, _MEMORY_STEPS)
    distance = value - moments.mean
    return RunningMoments(
        count=moments.count + 1,
        mean=moments.mean + weight * distance,
        variance=(1 - weight) * (moments.variance + weight * distance**2),
    )
