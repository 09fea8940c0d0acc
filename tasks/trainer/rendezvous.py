"""Brings the ranks together, and carries an error from one to the rest when no collective can."""

import ipaddress
import os
import pickle
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch.distributed as dist

from ...core.errors import MilepostError
from ...model.training.distributed import ALONE, PATIENCE, Distributed
from .ranks import LISTENER

_POLL_SECONDS = 0.5


class Noticeboard:
    """Holds the first error of any rank, in torchrun's key-value store. Without a store it holds nothing."""

    def __init__(self, store: Any = None) -> None:
        self._store = store and store.clone()  # A connection that another thread waits on cannot be asked.

    def post(self, error: MilepostError) -> MilepostError:
        """Returns the first error. Once one rank has left, the others meet errors that only hide its cause."""
        if self._store:
            with suppress(dist.DistError):
                self._store.compare_set("error", "", pickle.dumps(error))
                return self._first() or error
        return error

    def watch(self, on_error: Callable[[MilepostError], None]) -> None:
        """A rank that waits in a collective would never learn that its peer has failed."""

        def poll() -> None:
            with suppress(dist.DistError):
                while not (error := self._first()):
                    time.sleep(_POLL_SECONDS)
                on_error(error)

        if self._store:
            threading.Thread(target=poll, daemon=True).start()

    def _first(self) -> MilepostError | None:
        return pickle.loads(self._store.get("error")) if self._store.check(["error"]) else None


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
    return Distributed(rank, size, local_size), Noticeboard(None if listener else store)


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
        time.sleep(_POLL_SECONDS / 10)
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
