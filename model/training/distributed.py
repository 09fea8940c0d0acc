"""The ranks that train one run together, a device each. A single rank needs no communication."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.errors import MilepostError

T = TypeVar("T")

PATIENCE = timedelta(days=1)
"""The others wait while the first rank uploads, or while its flow is busy. It is the client that notices a hang."""


@functools.cache
def _group(device: str) -> Any:
    """NCCL's group is made on first use, since it reads torch's `deterministic` setting only then."""
    return dist.new_group(backend="nccl", timeout=PATIENCE) if device == "cuda" else dist.group.WORLD


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """This many of the ranks are on this machine."""
    device: str = "cpu"
    """Large tensors travel between these devices."""
    rehearsing: bool = False
    """A rank that rehearses takes the memory that it will need, and leaves out all communication."""

    @property
    def _connected(self) -> bool:
        return self.size > 1 and not self.rehearsing

    def all_reduce(self, values: Tensor, operation: Any = None) -> Tensor:
        """Sums over the ranks, unless `operation` is another ReduceOp."""
        if self._connected:
            dist.all_reduce(values, operation or dist.ReduceOp.SUM, _group(values.device.type))
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, says whether any rank has it set. It travels between CPUs, so no device waits."""
        return (self.all_reduce(torch.tensor(flags).int()) > 0).tolist() if self._connected else list(flags)

    def minimum(self, value: int) -> int:
        return int(self.all_reduce(torch.tensor(value), dist.ReduceOp.MIN))

    def broadcast(self, value: T) -> T:
        box = [value]
        if self._connected:
            dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return box[0]

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Only the first rank calls `function`, and every rank gets its result or its expected error."""
        if not self._connected:
            return function()
        outcome: Any = None
        try:
            outcome = function() if self.rank == 0 else None
        except MilepostError as error:
            outcome, error.on_every_rank = error, True
        if isinstance(outcome := self.broadcast(outcome), MilepostError):
            raise outcome
        result: T = outcome
        return result

    def from_owner(self, tensor: Tensor, owner: int) -> Tensor:
        """Gives every rank the owner's values. The others pass a tensor of the same shape, on the meta device."""
        if not self._connected:
            return tensor
        tensor = tensor.to(self.device) if self.rank == owner else torch.empty_like(tensor, device=self.device)
        dist.broadcast(tensor := tensor.contiguous(), owner, _group(self.device))
        return tensor

    def from_first_rank(self, arrays: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Only the first rank reads `arrays`. The others get them one at a time."""
        if not self._connected:
            yield from arrays
            return
        unread, held = iter(arrays), list[Tensor]()

        def read_one() -> tuple[str, torch.Size, torch.dtype] | None:
            for name, array in unread:
                held.append(torch.as_tensor(array))
                return name, held[0].shape, held[0].dtype
            return None

        while header := self.on_first_rank(read_one):
            name, shape, dtype = header
            yield name, self.from_owner(held.pop() if held else torch.empty(shape, dtype=dtype, device="meta"), 0)

    def share_updates(self, weights: Mapping[str, Tensor], owners: Mapping[str, int]) -> None:
        """Overwrites each weight with its owner's."""
        if self._connected:
            group = _group(self.device)
            sent = [dist.broadcast(weights[name].detach(), owner, group, True) for name, owner in owners.items()]
            for work in sent:
                work.wait()

    def divide(self, groups: Iterable[Mapping[str, Tensor]]) -> dict[str, int]:
        """Gives each tensor an owner, so that the ranks get about equal shares of every group."""
        owners, of_all = {}, [0] * self.size
        for tensors in groups:
            of_group = [0] * self.size
            for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
                owners[name] = owner = min(zip(of_group, of_all, range(self.size), strict=True))[2]
                of_group[owner] += tensors[name].numel()
                of_all[owner] += tensors[name].numel()
        return owners

    def replicate(self, module: nn.Module) -> nn.Module:
        """Wraps the module in DDP. Its gradients then live in DDP's buckets, and must be zeroed and not dropped."""
        for weight in filter(lambda weight: weight.requires_grad, module.parameters()):
            # DDP moves a gradient that exists into its bucket. A later one would be a second copy.
            weight.grad = torch.zeros_like(weight) if self.rehearsing else weight.new_zeros(()).expand_as(weight)
        if self.rehearsing:
            return module
        # Looking for unused weights also stops DDP from rebuilding its buckets after a process's first step.
        # That would reorder the sums, and a resume on three or more processes would not be bitwise.
        return nn.parallel.DistributedDataParallel(
            module,
            process_group=_group(self.device),
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=False,
        )

    def shard(self, module: nn.Module, blocks: list[nn.Module], block_dtype: torch.dtype | None) -> None:
        """Applies FSDP. With `block_dtype`, the blocks' weights are gathered in that precision."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = DeviceMesh.from_group(_group(self.device), self.device)
        policy = MixedPrecisionPolicy(block_dtype, block_dtype and torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        root = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # Otherwise a rank whose micro-batch missed an expert would send fewer gradients than the others expect.
        if hasattr(root, "set_reduce_scatter_unused_params"):  # torch 2.9 lacks it.
            root.set_reduce_scatter_unused_params(True)


ALONE = Distributed()
