"""Moves live tensors to and from arrays, which know nothing of devices, wrappers or ranks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.errors import BadInputError, DivergedError
from .distributed import ALONE, Distributed
from .shards import local, own_rows, whole

Array = NDArray[Any]

_REMEDY = "Use the settings, or the source, of the network that it was saved from."


def gathered(
    tensors: Mapping[str, Tensor], distributed: Distributed = ALONE, owners: Mapping[str, int] = {}
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor whole, from its shards or from its owner. Every rank must go through all of them."""
    for name, tensor in tensors.items():
        yield name, distributed.from_owner(tensor, owners[name]) if name in owners else whole(tensor.detach())


def state_arrays(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Array]]:
    """On the CPU these are views, and from a device one tensor is copied at a time."""
    for name, live in tensors:
        tensor = live.cpu().contiguous()
        if tensor.is_floating_point() and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise DivergedError(f"{name} is no longer finite.", "Go back to an earlier checkpoint.")
        yield name, tensor.numpy()


@torch.no_grad()
def load_state(tensors: Mapping[str, Tensor], arrays: Iterable[tuple[str, Array | Tensor]]) -> None:
    """A tensor on the meta device stands for one that another rank owns, and takes nothing."""
    unfilled = dict(tensors)
    for name, array in arrays:
        if name not in unfilled:
            raise BadInputError(f"The checkpoint has {name}, and this network does not.", _REMEDY)
        if (tensor := unfilled.pop(name)).shape != array.shape:
            raise BadInputError(
                f"{name} is {list(array.shape)} in the checkpoint, but {list(tensor.shape)} here.", _REMEDY
            )
        if not tensor.is_meta:
            local(tensor).copy_(own_rows(torch.as_tensor(array), tensor))
    if unfilled:
        raise BadInputError(f"This network has {next(iter(unfilled))}, and the checkpoint does not.", _REMEDY)
