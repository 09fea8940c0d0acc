"""Communication between the ranks that train one run, and the tensors that FSDP shards among them.

`Distributed` wraps torch.distributed, DDP and FSDP so that the same code serves one process or many: with one rank,
its collectives do nothing. Every rank must make the same calls in the same order, or the others hang.

Under FSDP a weight is a DTensor whose rows are divided among the ranks, and the last ranks may have fewer or none. The
functions at the end treat such tensors and plain ones alike. An argument called `like` is a tensor whose sharding is to
be followed.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.errors import MilepostError

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(days=1)
"""The timeout of a collective.

It is long, because the other ranks wait while rank 0 uploads or its parent process is busy. A real hang is noticed by
the parent process instead.
"""


@functools.cache
def _process_group(device: str) -> Any:
    if device == "cuda":
        # Made on first use, since NCCL's group reads torch's `deterministic` setting only when it is created.
        return dist.new_group(backend="nccl", timeout=COLLECTIVE_TIMEOUT)
    return dist.group.WORLD


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """Number of ranks on this machine."""
    device: str = "cpu"
    """The kind of device through which large tensors are sent."""
    is_trial: bool = False
    """True in a trial step that tests whether the memory suffices. It allocates as usual, but never communicates."""

    @property
    def _connected(self) -> bool:
        return self.size > 1 and not self.is_trial

    def all_reduce(self, values: Tensor, operation: Any = None) -> Tensor:
        """Sums over the ranks, unless `operation` is another ReduceOp."""
        if self._connected:
            dist.all_reduce(values, operation or dist.ReduceOp.SUM, _process_group(values.device.type))
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, says whether any rank has it set. It travels between CPUs, so no device waits."""
        if not self._connected:
            return list(flags)
        counts = self.all_reduce(torch.tensor(flags).int())
        return (counts > 0).tolist()

    def minimum(self, value: int) -> int:
        return int(self.all_reduce(torch.tensor(value), dist.ReduceOp.MIN))

    def broadcast(self, value: T) -> T:
        """Returns rank 0's `value` on every rank."""
        box = [value]
        if self._connected:
            dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return box[0]

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0 only. Every rank gets its result, or raises its MilepostError."""
        if not self._connected:
            return function()
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = function()
            except MilepostError as error:
                error.on_every_rank = True
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, MilepostError):
            raise outcome
        return cast(T, outcome)

    def from_owner(self, tensor: Tensor, owner: int) -> Tensor:
        """Gives every rank the owner's values. The others pass a tensor of the same shape, on the meta device."""
        if not self._connected:
            return tensor
        tensor = tensor.to(self.device) if self.rank == owner else torch.empty_like(tensor, device=self.device)
        tensor = tensor.contiguous()
        dist.broadcast(tensor, owner, _process_group(self.device))
        return tensor

    def from_first_rank(self, arrays: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Yields named `arrays` on every rank, one at a time. Only rank 0 iterates over them."""
        if not self._connected:
            yield from arrays
            return
        remaining = iter(arrays)
        unsent: list[Tensor] = []  # On rank 0, it holds the tensor whose header has just been sent.

        def read_header() -> tuple[str, torch.Size, torch.dtype] | None:
            item = next(remaining, None)
            if item is None:
                return None
            name, array = item
            tensor = torch.as_tensor(array)
            unsent.append(tensor)
            return name, tensor.shape, tensor.dtype

        while header := self.on_first_rank(read_header):
            name, shape, dtype = header
            if self.rank == 0:
                yield name, self.from_owner(unsent.pop(), owner=0)
            else:
                yield name, self.from_owner(torch.empty(shape, dtype=dtype, device="meta"), owner=0)

    def broadcast_from_owners(self, weights: Mapping[str, Tensor], owners: Mapping[str, int]) -> None:
        """Overwrites each weight that has an owner with the owner's copy."""
        if not self._connected:
            return
        group = _process_group(self.device)
        broadcasts = [
            dist.broadcast(weights[name].detach(), owner, group, async_op=True) for name, owner in owners.items()
        ]
        for broadcast in broadcasts:
            broadcast.wait()

    def divide(self, groups: Iterable[Mapping[str, Tensor]]) -> dict[str, int]:
        """Gives each tensor an owner, so that the ranks get about equal shares of every group.

        The largest tensor goes first, to the rank that has least of its group, and on a tie least of all groups.
        """
        owners = {}
        total_load = [0] * self.size
        for tensors in groups:
            group_load = [0] * self.size
            for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
                _, _, owner = min((group_load[rank], total_load[rank], rank) for rank in range(self.size))
                owners[name] = owner
                group_load[owner] += tensors[name].numel()
                total_load[owner] += tensors[name].numel()
        return owners

    def replicate(self, module: nn.Module) -> nn.Module:
        """Wraps the module in DDP. Its gradients then live in DDP's buckets, and must be zeroed and not dropped."""
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        if self.is_trial:
            for weight in trained:
                weight.grad = torch.zeros_like(weight)  # This takes the memory that the buckets would.
            return module
        for weight in trained:
            # DDP moves a gradient that exists into its bucket, where one made later would be a second copy.
            # An expanded zero exists without taking memory.
            weight.grad = weight.new_zeros(()).expand_as(weight)
        # Looking for unused weights also stops DDP from rebuilding its buckets after a process's first step.
        # That would reorder the sums, and a resume on three or more processes would not be bitwise.
        return nn.parallel.DistributedDataParallel(
            module,
            process_group=_process_group(self.device),
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=False,
        )

    def shard(self, module: nn.Module, blocks: list[nn.Module], block_dtype: torch.dtype | None) -> None:
        """Applies FSDP. With `block_dtype`, the blocks' weights are gathered in that precision."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = DeviceMesh.from_group(_process_group(self.device), self.device)
        reduce_dtype = torch.float32 if block_dtype else None
        policy = MixedPrecisionPolicy(param_dtype=block_dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        root = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # Otherwise a rank whose micro-batch missed an expert would send fewer gradients than the others expect.
        if hasattr(root, "set_reduce_scatter_unused_params"):  # torch 2.9 lacks it.
            root.set_reduce_scatter_unused_params(True)


SINGLE_PROCESS = Distributed()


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
