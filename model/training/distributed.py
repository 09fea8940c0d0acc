"""The ranks that train one run together, a device each. A single rank needs no communication."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")

# The others wait while the first rank uploads, or while its flow is busy. It is the client that notices a hang.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """This many of the ranks are on this machine."""

    @classmethod
    def join(cls, listener: str | None) -> "Distributed":
        """Goes by torchrun's variables. `listener` is the descriptor of a socket on which the first rank listens."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if size == 1:
            return cls()
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            backend = "cpu:gloo,cuda:nccl"
        store = None
        if listener:
            port, ours = int(os.environ["MASTER_PORT"]), int(listener) if rank == 0 else None
            store = dist.TCPStore("127.0.0.1", port, size, rank == 0, _PATIENCE, master_listen_fd=ours)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        return cls(rank, size, int(os.environ["LOCAL_WORLD_SIZE"]))

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process has it set. It travels between CPUs, so no device waits."""
        return list(flags) if self.size == 1 else (self.all_reduce(torch.tensor(flags).int()) > 0).tolist()

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return box[0]

    def replicate(self, module: nn.Module) -> nn.Module:
        # Looking for unused weights also stops DDP from rebuilding its buckets after a process's first step.
        # That would reorder the sums, and a resume on three or more processes would not be bitwise.
        return nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=True, init_sync=False
        )

    def shard(self, module: nn.Module, blocks: list[nn.Module], device: str) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device, (self.size,))
        for part in (*blocks, module):
            fully_shard(part, mesh=mesh, reshard_after_forward=True)


ALONE = Distributed()

# Under FSDP a tensor is a DTensor, whose rows are divided among the ranks. Importing that class takes a second.


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This process's rows, sharing their memory."""
    result: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return result


def whole(tensor: Any) -> Tensor:
    """Gathers all the rows. Every rank must ask at the same time."""
    result: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return result


def own_rows(full: Tensor, like: Any) -> Tensor:
    """The part of `full` that matches `local(like)`."""
    if not is_sharded(like):
        return full
    rows = -(-len(full) // like.device_mesh.size())
    return full[like.device_mesh.get_local_rank() * rows :][:rows]
