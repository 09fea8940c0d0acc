"""The mean of late weights. It is kept in host memory, divided among the ranks."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .distributed import Distributed
from .shards import whole
from .state import gathered


class WeightAverage:
    def __init__(self, weights: Mapping[str, Tensor], distributed: Distributed) -> None:
        self._distributed = distributed
        # A buffer can differ from rank to rank, and checkpoints hold that of the first.
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self._owners = dict.fromkeys(weights, 0) | distributed.divide([trained])
        places = {name: "cpu" if owner == distributed.rank else "meta" for name, owner in self._owners.items()}
        self.state = {name: torch.empty(it.shape, dtype=it.dtype, device=places[name]) for name, it in weights.items()}

    @torch.no_grad()
    def include(self, weights: Mapping[str, Tensor], count: int) -> None:
        """Makes `weights` the last of `count` copies in the mean."""
        for name, weight in weights.items():
            mean, values = self.state[name], whole(weight)
            if mean.is_meta:
                continue
            if count > 1 and mean.is_floating_point():
                mean.lerp_(values.cpu(), 1 / count)
            else:
                mean.copy_(values)

    def gathered(self) -> Iterator[tuple[str, Tensor]]:
        return gathered(self.state, self._distributed, self._owners)
