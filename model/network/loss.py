"""The head and the cross-entropy, computed so that a batch's logits never exist all at once.

With a large vocabulary, the logits are the largest tensor of a step. So the tokens are split into pieces, and each
piece's loss and gradients are computed in the forward pass, before the next piece's logits are allocated. The backward
pass only scales those gradients, in place, and can therefore run only once. With an accumulator, the head's gradient
goes straight into its sum, and the backward pass has nothing left to do.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.records import IGNORE
from .accumulation import Accumulator, add_product

# On a CPU, a piece's logits should stay close to the caches, but matrix products slow down below 512 rows.
_CPU_PIECE_TOKENS = 512
_CPU_PIECE_LOGITS = 1 << 25
# A GPU is fastest with large products. This many logits take 512 MiB in fp32.
_GPU_PIECE_LOGITS = 1 << 27
_CACHE_LINE_BYTES = 64

_Score = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a piece's hidden states, the head and the targets to the loss and the gradient of the logits."""


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return softcap * torch.tanh(logits.float() / softcap) if softcap else logits


def product_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a matrix product would take `x` here."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def summed_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    softcap: float | None = None,
    *,
    compiled: bool = False,
    gradient_scale: Tensor | None = None,
    fused: bool = False,
    accumulator: Accumulator | None = None,
) -> Tensor:
    """The cross-entropy summed over all targets. `hidden` is [tokens, width], and `head` is [vocabulary, width].

    The gradients are computed times `gradient_scale`. In fp16 that keeps small ones from underflowing, and large sums
    in range. With the head's `accumulator` they are final, so the backward pass must bring exactly that scale.
    """
    dtype = product_dtype(hidden)
    train = torch.is_grad_enabled()
    cross_entropy = _compiled_cross_entropy() if compiled else _cross_entropy
    if fused and train:
        cross_entropy = _compiled_one_kernel()
    # Uncompiled, the softmax would copy padded logits to make them contiguous.
    logits = _padded_logits if compiled and hidden.is_cpu else F.linear

    def score(piece: Tensor, weight: Tensor, piece_targets: Tensor) -> tuple[Tensor, Tensor]:
        return cross_entropy(logits(piece, weight), piece_targets, softcap, train, gradient_scale)

    loss: Tensor
    with torch.autocast(hidden.device.type, enabled=False):
        if accumulator and train:
            loss = _AccumulatingHeadLoss.apply(hidden.to(dtype), head, targets, score, accumulator)
        else:
            loss = _HeadLoss.apply(hidden, head, targets, score, dtype, train, gradient_scale)
    return loss


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    """The terms of `summed_loss`, in the same pieces, with 0 where there is no target. It is not for training."""
    size = piece_tokens(len(head), hidden.is_cpu)
    losses = [
        F.cross_entropy(capped(F.linear(piece, head), softcap).float(), piece_targets, reduction="none")
        for piece, piece_targets in zip(hidden.split(size), targets.split(size), strict=True)
    ]
    return torch.cat(losses)


def piece_tokens(vocabulary: int, on_cpu: bool) -> int:
    """Number of tokens in a piece. It is a power of two, which divides most batches evenly."""
    limit = (_CPU_PIECE_LOGITS if on_cpu else _GPU_PIECE_LOGITS) // vocabulary
    if on_cpu:
        limit = min(limit, _CPU_PIECE_TOKENS)
    return 1 << max(0, limit.bit_length() - 1)


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients of the hidden states and of the head in the forward pass, one piece at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        score: _Score,
        dtype: torch.dtype,
        train: bool,
        scale: Tensor | None,
    ) -> Tensor:
        size = piece_tokens(len(head), hidden.is_cpu)
        weight = head.detach().to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradients = []
        head_gradient = torch.zeros_like(head) if train else head
        for piece, piece_targets in zip(hidden.to(dtype).split(size), targets.split(size), strict=True):
            loss, logit_gradient = score(piece, weight, piece_targets)
            total += loss
            if train:
                hidden_gradients.append(logit_gradient @ weight)
                if dtype == head.dtype:
                    head_gradient.addmm_(logit_gradient.T, piece)
                else:
                    head_gradient += logit_gradient.T @ piece
            del logit_gradient  # before the next piece's logits are made
        if train:
            ctx.scale = scale
            ctx.gradients = torch.cat(hidden_gradients).to(hidden.dtype), head_gradient
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, head_gradient = ctx.gradients
        del ctx.gradients
        factor = upstream[0] if ctx.scale is None else upstream[0] / ctx.scale
        return hidden_gradient.mul_(factor), head_gradient.mul_(factor), None, None, None, None, None


class _AccumulatingHeadLoss(torch.autograd.Function):
    """Like `_HeadLoss`, but each product writes its gradient where it is needed, and no pass follows it."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, score: _Score, accumulator: Accumulator
    ) -> Tensor:
        size = piece_tokens(len(head), hidden.is_cpu)
        total = hidden.new_zeros((), dtype=torch.float32)
        ctx.hidden_gradient = torch.empty_like(hidden)
        pieces = zip(hidden.split(size), targets.split(size), ctx.hidden_gradient.split(size), strict=True)
        for piece, piece_targets, piece_gradient in pieces:
            loss, logit_gradient = score(piece, accumulator.cast_weight, piece_targets)
            total += loss
            torch.mm(logit_gradient, accumulator.cast_weight, out=piece_gradient)
            add_product(accumulator.gradient, logit_gradient.T, piece)
            del logit_gradient
        return total

    @staticmethod
    def backward(ctx: Any, *_upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient = ctx.hidden_gradient
        del ctx.hidden_gradient
        return hidden_gradient, None, None, None, None


def _padded_logits(piece: Tensor, weight: Tensor) -> Tensor:
    """Pads each row by a cache line. Rows a power of two apart would evict each other from a CPU's caches."""
    rows = piece.new_empty(len(piece), len(weight) + _CACHE_LINE_BYTES // piece.itemsize)
    return torch.mm(piece, weight.T, out=rows[:, : len(weight)])


def _cross_entropy(
    logits: Tensor, targets: Tensor, softcap: float | None, train: bool, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The summed loss, and when training its gradient with respect to the logits."""
    is_scored = (targets != IGNORE)[:, None]
    index = targets.clamp(min=0)[:, None]
    scores = capped(logits, softcap)
    log_probabilities = torch.log_softmax(scores, dim=1, dtype=torch.float32)
    loss = -(log_probabilities.gather(1, index) * is_scored).sum()
    if not train:
        return loss, logits
    if torch.compiler.is_compiling():  # a scatter would keep the passes from fusing into one
        is_target = torch.arange(logits.shape[1], device=logits.device) == index
        gradient = (log_probabilities.exp() - is_target.float()) * is_scored
    else:
        gradient = log_probabilities.exp_().mul_(is_scored).scatter_add_(1, index, -is_scored.float())
    if softcap:
        gradient *= 1 - (scores / softcap) ** 2
    if scale is not None:
        gradient *= scale
    # Compiled, writing over the logits costs nothing and saves a buffer of their size.
    if torch.compiler.is_compiling():
        return loss, logits.copy_(gradient)
    return loss, gradient.to(logits.dtype)


@cache
def _compiled_cross_entropy() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_cross_entropy, dynamic=False)


def _cross_entropy_in_one_kernel(
    logits: Tensor, targets: Tensor, softcap: float | None, _train: bool, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`_cross_entropy` in training, where a row's gradient is made by the kernel that has just summed that row.

    To fuse them, the compiler must see no gather, and the gradient must not overwrite the logits.
    """
    is_scored = (targets != IGNORE)[:, None]
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    scores = capped(logits, softcap).float()
    log_probabilities = torch.log_softmax(scores, dim=1)
    losses = -torch.where(is_target, log_probabilities, 0).sum(dim=1)
    gradient = (log_probabilities.exp() - is_target.float()) * is_scored
    if softcap:
        gradient *= 1 - (scores / softcap) ** 2
    if scale is not None:
        gradient *= scale
    return losses.sum(), gradient.to(logits.dtype)


@cache
def _compiled_one_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_cross_entropy_in_one_kernel, dynamic=False)
