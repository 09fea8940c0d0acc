"""Under FSDP a tensor is a DTensor, whose rows are divided among the ranks. These also take plain tensors."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # Importing the class takes a second.


def shard_count(tensor: Any) -> int:
    return int(tensor.device_mesh.size()) if is_sharded(tensor) else 1


def local(tensor: Any) -> Tensor:
    """Returns this rank's rows, sharing their memory."""
    result: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return result


def whole(tensor: Any) -> Tensor:
    """Gathers all the rows. Every rank must ask at the same time."""
    result: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return result


def own_rows(full: Tensor, like: Any) -> Tensor:
    """Returns the part of `full` that matches `local(like)`."""
    if not is_sharded(like):
        return full
    rows = -(-len(full) // shard_count(like))
    return full[like.device_mesh.get_local_rank() * rows :][:rows]


def rows_to_matrices(rows: Tensor, like: Any) -> Tensor:
    """Trades this rank's rows of many matrices for all the rows of its share of them. Zeros fill up a short share."""
    if (ranks := shard_count(like)) == 1:
        return rows
    share, height = -(-len(rows) // ranks), -(-len(like) // ranks)
    received = _all_to_all(F.pad(rows, (0, 0, 0, height - rows.shape[1], 0, share * ranks - len(rows))), like)
    return received.view(ranks, share, height, -1).transpose(0, 1).flatten(1, 2)[:, : len(like)]


def matrices_to_rows(matrices: Tensor, like: Any, count: int) -> Tensor:
    """Undoes `rows_to_matrices` for `count` matrices."""
    if (ranks := shard_count(like)) == 1:
        return matrices
    by_rank = F.pad(matrices, (0, 0, 0, -len(like) % ranks)).unflatten(1, (ranks, -1)).transpose(0, 1)
    return _all_to_all(by_rank.flatten(0, 1).contiguous(), like)[:count, : len(local(like))]


def _all_to_all(sent: Tensor, like: Any) -> Tensor:
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=like.device_mesh.get_group())
    return received
