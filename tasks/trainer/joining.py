"""Joins this process to its team, through `torch.distributed`."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from ...model.training.distributed import Distributed
from .ranks import LISTENER

# The others wait while the first uploads, or while its flow is busy. It is the client that notices a hang.
_PATIENCE = timedelta(days=1)


def join() -> Distributed:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        return Distributed()
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"
    store = None
    if listener := os.environ.get(LISTENER):
        port, ours = int(os.environ["MASTER_PORT"]), int(listener) if rank == 0 else None
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, _PATIENCE, master_listen_fd=ours)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    return Distributed(rank, size, int(os.environ["LOCAL_WORLD_SIZE"]))
