"""The tensors that a checkpoint holds: how they are saved and loaded, and the running mean of the weights.

A checkpoint must load on any device and any number of ranks. So it holds whole NumPy arrays, with no trace of DDP or
FSDP, and they pass one at a time. The mean for `train.average` is kept in host memory, divided among the ranks, since a
second copy of the weights may not fit on the device.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.errors import BadInputError, DivergedError
from .distributed import SINGLE_PROCESS, Distributed, local, own_rows, whole

Array = NDArray[Any]

_MISMATCH_REMEDY = "Use the settings, or the source, of the network that it was saved from."


def gathered(
    tensors: Mapping[str, Tensor], distributed: Distributed = SINGLE_PROCESS, owners: Mapping[str, int] = {}
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor whole, from its shards or from its owner. Every rank must go through all of them."""
    for name, tensor in tensors.items():
        if name in owners:
            yield name, distributed.from_owner(tensor, owners[name])
        else:
            yield name, whole(tensor.detach())


def state_arrays(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Array]]:
    """Yields each tensor as an array. Raises DivergedError for one that is not finite, so that it is never saved.

    For tensors on the CPU the arrays are views, which the next step will change.
    """
    for name, live in tensors:
        tensor = live.cpu().contiguous()
        if not _is_finite(tensor):
            raise DivergedError(f"{name} is no longer finite.", "Go back to an earlier checkpoint.")
        yield name, tensor.numpy()


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    # Any NaN or infinity shows in the extremes. Unlike `isfinite` on the whole tensor, they take no memory.
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


@torch.no_grad()
def load_state(tensors: Mapping[str, Tensor], arrays: Iterable[tuple[str, Array | Tensor]]) -> None:
    """Copies `arrays` into `tensors`, whose names and shapes must match exactly.

    A tensor on the meta device stands for one that another rank owns, and is left alone.
    """
    unfilled = dict(tensors)
    for name, array in arrays:
        if name not in unfilled:
            raise BadInputError(f"The checkpoint has {name}, and this network does not.", _MISMATCH_REMEDY)
        tensor = unfilled.pop(name)
        if tensor.shape != array.shape:
            raise BadInputError(
                f"{name} is {list(array.shape)} in the checkpoint, but {list(tensor.shape)} here.", _MISMATCH_REMEDY
            )
        if not tensor.is_meta:
            local(tensor).copy_(own_rows(torch.as_tensor(array), tensor))
    if unfilled:
        raise BadInputError(f"This network has {next(iter(unfilled))}, and the checkpoint does not.", _MISMATCH_REMEDY)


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
