"""The running mean of the weights over the last stretch of a run, for `train.average`.

A second copy of the weights may not fit on the device, so the mean is kept in host memory. Each tensor has one owner
among the ranks, and the others hold a placeholder on the meta device. Every update copies the weights to the host.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .distributed import Distributed
from .shards import whole
from .state import gathered


class WeightAverage:
    def __init__(self, weights: Mapping[str, Tensor], distributed: Distributed) -> None:
        self._distributed = distributed
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        # Rank 0 owns the buffers. They can differ from rank to rank, and checkpoints hold those of rank 0.
        self._owners = dict.fromkeys(weights, 0)
        self._owners.update(distributed.divide([trained]))
        self.state: dict[str, Tensor] = {}
        for name, weight in weights.items():
            device = "cpu" if self._owners[name] == distributed.rank else "meta"
            self.state[name] = torch.empty(weight.shape, dtype=weight.dtype, device=device)

    @torch.no_grad()
    def include(self, weights: Mapping[str, Tensor], count: int) -> None:
        """Adds `weights` to the mean, which is then over `count` copies."""
        for name, weight in weights.items():
            mean = self.state[name]
            values = whole(weight)  # Every rank must take part in the gather, even if it is not the owner.
            if mean.is_meta:
                continue
            if count > 1 and mean.is_floating_point():
                mean.lerp_(values.cpu(), 1 / count)
            else:
                mean.copy_(values)

    def gathered(self) -> Iterator[tuple[str, Tensor]]:
        return gathered(self.state, self._distributed, self._owners)
