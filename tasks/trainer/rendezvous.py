"""Brings the ranks together."""

import ipaddress
import os
import secrets
import socket
import time
from typing import Any

import psutil
import torch.distributed as dist

from ...core.errors import BadInputError
from ...model.training.distributed import ALONE, PATIENCE, Distributed
from .launchers import TARGET
from .noticeboard import POLL_SECONDS, Noticeboard
from .ranks import LISTENER


def join() -> tuple[Distributed, Noticeboard]:
    """Goes by torchrun's variables. The ranks that Milepost starts report their errors to the client directly."""
    rank, size, local_size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if size == 1:
        return ALONE, Noticeboard()
    store: Any
    if listener := os.environ.get(LISTENER):
        port, ours = int(os.environ["MASTER_PORT"]), int(listener) if rank == 0 else None
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, PATIENCE, master_listen_fd=ours)
    else:
        store = next(dist.rendezvous("env://", timeout=PATIENCE))[0]
        store = dist.PrefixStore(agree_on_a_name(store, rank, size), store)
    if local_size < size:
        choose_interface(store, os.environ["MASTER_ADDR"], is_last_rank=rank == size - 1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    distributed = Distributed(rank, size, local_size)
    return distributed, Noticeboard(None if listener else store, distributed)


def require_one_target(distributed: Distributed) -> None:
    """Otherwise a task that was given a run of its own would help with the first task's, and report success."""
    if (own := os.environ.get(TARGET)) and any(distributed.any(distributed.broadcast(own) != own)):
        raise BadInputError(
            "The tasks of this srun were given different runs or settings, but together they would train one run.",
            "For a run in each task, start each as: env -u SLURM_STEP_NUM_TASKS milepost train ...",
        )


def agree_on_a_name(store: Any, rank: int, size: int) -> str:
    """Returns a new name that all ranks share, for the keys of this launch.

    torchrun's store outlives a restart with the old keys in it, and its count of restarts differs between machines.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"milepost/asks/{rank}", name)
        name = str(store.get(f"milepost/answers/{name}"), "ascii")
        store.add(f"{name}/joined", 1)
        return name
    while store.add(f"{name}/joined", 0) < size - 1:
        for other in range(1, size):
            store.set(f"milepost/answers/{store.get(f'milepost/asks/{other}').decode()}", name)
        time.sleep(POLL_SECONDS / 10)
    return name


def choose_interface(store: Any, master: str, *, is_last_rank: bool) -> None:
    """Has gloo listen on the interface that leads to the first machine.

    Gloo's own choice is the address of the host's name, and many systems map that name to loopback.
    """
    family, *_, (address, *_) = socket.getaddrinfo(master, None, type=socket.SOCK_DGRAM)[0]
    if is_last_rank:
        store.set("master", address)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if ipaddress.ip_address(address).is_loopback:  # The first machine learns its address from one that has reached it.
        family, *_, (address, *_) = socket.getaddrinfo(store.get("master").decode(), None, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((address, 9))  # This only looks the route up, and sends nothing.
        own = route.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if own in (each.address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name
