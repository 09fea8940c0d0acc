"""Muon: momentum, made orthogonal before it is applied."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# Keller Jordan's quintic, which pushes every singular value close to 1 in five rounds.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
_BATCH_ELEMENTS = 1 << 27


def orthogonalise(matrices: Tensor) -> Tensor:
    """[count, rows, columns], by Newton-Schulz iteration on the smaller side."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon:
    """Treats each matrix of a fused projection on its own, and works on all those of one shape at once."""

    def __init__(
        self, weights: Mapping[str, Tensor], parts: Mapping[str, Sequence[int] | None], dtype: torch.dtype
    ) -> None:
        self._weights, self._parts, self._dtype = weights, parts, dtype
        self.momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self, lr: float, momentum: float, weight_decay: float) -> None:
        """Uses up the gradients."""
        weights = list(self._weights.values())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        momenta = list(self.momenta.values())
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)  # Nesterov's look ahead
        if weight_decay:
            torch._foreach_mul_(weights, 1 - lr * weight_decay)

        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, weight, direction in zip(self._weights, weights, gradients, strict=True):
            rows = list(self._parts[name] or [len(weight)])
            for matrix, matrix_direction in zip(weight.split(rows), direction.split(rows), strict=True):
                by_shape[matrix.shape].append((matrix, matrix_direction))
        for (height, width), pairs in by_shape.items():
            at_once = max(1, _BATCH_ELEMENTS // (height * width))
            for first in range(0, len(pairs), at_once):
                matrices, directions = zip(*pairs[first : first + at_once], strict=True)
                updates = orthogonalise(torch.stack(directions).to(self._dtype))
                torch._foreach_add_(matrices, updates.unbind(), alpha=-lr * max(1, height / width) ** 0.5)
