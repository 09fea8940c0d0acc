"""Moves live tensors to and from arrays, which know nothing of devices, wrappers or shards."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.errors import BadInputError, DivergedError
from .distributed import local, own_rows, whole

Array = NDArray[Any]

_REMEDY = "Use the settings, or the source, of the network that it was saved from."


def state_arrays(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Array]]:
    """On the CPU these are views, and from a device one tensor is copied at a time."""
    for name, live in tensors.items():
        tensor = whole(live.detach()).cpu().contiguous()
        if tensor.is_floating_point() and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise DivergedError(f"{name} is no longer finite.", "Go back to an earlier checkpoint.")
        yield name, tensor.numpy()


@torch.no_grad()
def load_state(tensors: Mapping[str, Tensor], arrays: Iterable[tuple[str, Array | Tensor]]) -> None:
    unfilled = dict(tensors)
    for name, array in arrays:
        if name not in unfilled:
            raise BadInputError(f"The checkpoint has {name}, and this network does not.", _REMEDY)
        if (tensor := unfilled.pop(name)).shape != array.shape:
            raise BadInputError(
                f"{name} is {list(array.shape)} in the checkpoint, but {list(tensor.shape)} here.", _REMEDY
            )
        local(tensor).copy_(own_rows(torch.as_tensor(array), tensor))
    if unfilled:
        raise BadInputError(f"This network has {next(iter(unfilled))}, and the checkpoint does not.", _REMEDY)
