"""Muon as an `UpdateRule`: Nesterov momentum, orthogonalised before it is applied.

Weights of one shape are stacked and orthogonalised together, which needs far fewer kernels than one at a time. A fused
projection, such as the one for queries, keys and values, is split so that each of its matrices is treated on its own.
Muon suits only matrices, and optimizer.py gives all other weights to AdamW.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.config import Optimizer as Settings
from ...core.records import Machine
from ..network.interface import Network
from .newton_schulz import orthogonalise
from .shards import local, matrices_to_rows, rows_to_matrices, shard_count

# A rank orthogonalises at most this many elements at once, or else one weight. That bounds the scratch memory.
_BATCH_ELEMENTS = 1 << 25
# A batch and the intermediate products of its iteration take about this many times the batch's size.
_SCRATCH_COPIES = 4


class _Batch(NamedTuple):
    """Weights of one shape that are updated together."""

    names: list[str]
    part_rows: list[int]
    """The number of rows of each matrix that is fused into such a weight."""


def _batch_by_shape(weights: Mapping[str, Tensor], network: Network) -> list[_Batch]:
    names_by_shape: dict[tuple[tuple[int, ...], int], list[str]] = defaultdict(list)
    for name, weight in weights.items():
        part_rows = tuple(network.matrix_parts(name) or [len(weight)])
        names_by_shape[part_rows, weight.shape[1]].append(name)

    batches = []
    for (part_rows, columns), names in names_by_shape.items():
        per_rank = max(1, _BATCH_ELEMENTS // (sum(part_rows) * columns))
        batch_size = per_rank * shard_count(weights[names[0]])
        for first in range(0, len(names), batch_size):
            batches.append(_Batch(names[first : first + batch_size], list(part_rows)))
    return batches


class Muon:
    def __init__(self, weights: Mapping[str, Tensor], settings: Settings, network: Network, machine: Machine) -> None:
        self._weights = weights
        self._momentum = settings.momentum
        self._dtype = torch.bfloat16 if machine.precision == "bf16" else torch.float32
        self._batches = _batch_by_shape(weights, network)
        self.state = {f"{name}.momentum": torch.zeros_like(weight) for name, weight in weights.items()}
        largest_batch = max(len(batch.names) * weights[batch.names[0]].numel() for batch in self._batches)
        self.scratch_bytes = _SCRATCH_COPIES * largest_batch * self._dtype.itemsize

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return weight.ndim == 2

    def step(self, lr: float, weight_decay: float, grad_scale: Tensor, skip: Tensor) -> None:
        """Overwrites the gradients, which serve as scratch space."""
        # Branching on `skip` would make the host wait for the device. So a skipped step runs too, multiplied by 0.
        applied = (~skip).float()
        for batch in self._batches:
            weights = [self._weights[name] for name in batch.names]
            gradients = [local(weight.grad) for weight in weights]
            momenta = [local(self.state[f"{name}.momentum"]) for name in batch.names]
            for gradient, momentum in zip(gradients, momenta, strict=True):
                gradient.div_(grad_scale)
                # In a skipped step the gradient is replaced by the momentum, which then stays as it is.
                torch.where(skip, momentum, gradient, out=gradient)
            torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
            torch._foreach_lerp_(gradients, momenta, self._momentum)  # Nesterov's look ahead

            # Under FSDP each rank gets some of the matrices whole, so that none is orthogonalised twice.
            directions = rows_to_matrices(torch.stack([each.to(self._dtype) for each in gradients]), weights[0])
            for part in directions.split(batch.part_rows, dim=1):
                # This gives the entries of a tall matrix's update the same size as those of a square one.
                aspect_scale = max(1, part.shape[1] / part.shape[2]) ** 0.5
                part.copy_(orthogonalise(part) * (applied * aspect_scale))
            updates = list(matrices_to_rows(directions, weights[0], len(weights)))

            local_weights = [local(weight) for weight in weights]
            if weight_decay:
                torch._foreach_mul_(local_weights, 1 - lr * weight_decay * applied)
            torch._foreach_add_(local_weights, updates, alpha=-lr)
