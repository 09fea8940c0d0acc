"""Muon: momentum, made orthogonal before it is applied."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.config import Optimizer as Settings
from ...core.records import Machine
from ..network.interface import Network
from .newton_schulz import orthogonalise
from .shards import local, matrices_to_rows, rows_to_matrices, shard_count

_BATCH_ELEMENTS = 1 << 25


class Muon:
    """Treats each matrix of a fused projection on its own, and works on many weights of one shape at once."""

    def __init__(self, weights: Mapping[str, Tensor], settings: Settings, network: Network, machine: Machine) -> None:
        self._weights, self._momentum = weights, settings.momentum
        self._dtype = torch.bfloat16 if machine.precision == "bf16" else torch.float32
        self.state = {f"{name}.momentum": torch.zeros_like(weight) for name, weight in weights.items()}
        alike: dict[tuple[tuple[int, ...], int], list[str]] = defaultdict(list)
        for name, weight in weights.items():
            alike[tuple(network.matrix_parts(name) or [len(weight)]), weight.shape[1]].append(name)
        self._batches = [
            (list(rows), names[first : first + at_once])
            for (rows, columns), names in alike.items()
            for at_once in [max(1, _BATCH_ELEMENTS // (sum(rows) * columns)) * shard_count(weights[names[0]])]
            for first in range(0, len(names), at_once)
        ]
        largest = max(len(names) * weights[names[0]].numel() for _, names in self._batches)
        self.scratch_bytes = 4 * largest * self._dtype.itemsize

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return weight.ndim == 2

    def step(self, lr: float, weight_decay: float, grad_scale: Tensor, skip: Tensor) -> None:
        """This uses up the gradients."""
        applied, momentum = (~skip).float(), self._momentum
        for rows, names in self._batches:
            weights = [self._weights[name] for name in names]
            gradients = [local(weight.grad) for weight in weights]
            momenta = [local(self.state[f"{name}.momentum"]) for name in names]
            for gradient, held in zip(gradients, momenta, strict=True):
                # A gradient that equals the momentum leaves it as it is.
                torch.where(skip, held, gradient.div_(grad_scale), out=gradient)
            torch._foreach_lerp_(momenta, gradients, 1 - momentum)
            torch._foreach_lerp_(gradients, momenta, momentum)  # Nesterov's look ahead

            # Under FSDP each rank gets some of the matrices whole, so that none is orthogonalised twice.
            directions = rows_to_matrices(torch.stack([each.to(self._dtype) for each in gradients]), weights[0])
            for part in directions.split(rows, dim=1):
                part.copy_(orthogonalise(part) * (applied * max(1, part.shape[1] / part.shape[2]) ** 0.5))
            updates = list(matrices_to_rows(directions, weights[0], len(weights)))
            if weight_decay:
                torch._foreach_mul_(list(map(local, weights)), 1 - lr * weight_decay * applied)
            torch._foreach_add_(list(map(local, weights)), updates, alpha=-lr)
