"""Functions that treat FSDP's sharded tensors and plain tensors alike.

Under FSDP a weight is a DTensor whose rows are divided among the ranks. Each rank has the same number of rows, rounded
up, so the last ranks may have fewer or none. With these functions the optimizer and the checkpoint code need only one
path. An argument called `like` is a tensor whose sharding is to be followed.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # An isinstance check would import DTensor, which takes a second.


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
    shard_rows = math.ceil(len(full) / shard_count(like))
    first = like.device_mesh.get_local_rank() * shard_rows
    return full[first : first + shard_rows]


def rows_to_matrices(rows: Tensor, like: Any) -> Tensor:
    """Trades this rank's rows of many matrices for all the rows of some of them.

    It takes [matrices, local rows, columns] and returns [matrices per rank, all rows, columns]. If the matrices do not
    divide evenly among the ranks, the last ranks get matrices of zeros.
    """
    ranks = shard_count(like)
    if ranks == 1:
        return rows
    per_rank = math.ceil(len(rows) / ranks)
    shard_rows = math.ceil(len(like) / ranks)
    missing_rows = shard_rows - rows.shape[1]
    missing_matrices = per_rank * ranks - len(rows)
    received = _all_to_all(F.pad(rows, (0, 0, 0, missing_rows, 0, missing_matrices)), like)
    by_matrix = received.view(ranks, per_rank, shard_rows, -1).transpose(0, 1)
    return by_matrix.flatten(1, 2)[:, : len(like)]


def matrices_to_rows(matrices: Tensor, like: Any, count: int) -> Tensor:
    """Undoes `rows_to_matrices` for `count` matrices."""
    ranks = shard_count(like)
    if ranks == 1:
        return matrices
    missing_rows = -len(like) % ranks
    by_rank = F.pad(matrices, (0, 0, 0, missing_rows)).unflatten(1, (ranks, -1)).transpose(0, 1)
    received = _all_to_all(by_rank.flatten(0, 1).contiguous(), like)
    return received[:count, : len(local(like))]


def _all_to_all(sent: Tensor, like: Any) -> Tensor:
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=like.device_mesh.get_group())
    return received
