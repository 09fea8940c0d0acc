"""Brings the ranks together, and tells each of them when another has failed.

A rank that waits in a collective never learns that its peer has died. On one machine the client sees that, and ends
them all. Under a launcher nobody does, so there the ranks pass errors and heartbeats through its key-value store.
"""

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

from ...core.errors import BadInputError, MachineError, MilepostError
from ...core.text import format_duration
from ...model.training.distributed import COLLECTIVE_TIMEOUT, SINGLE_PROCESS, Distributed
from .launchers import LISTENER, TARGET

# How often a rank beats, and looks for an error.
POLL_SECONDS = 0.5
# A rank that has not beaten for this long is gone. A thread of its own beats, so a long step is no silence.
SILENCE_SECONDS = 180
# The first rank may leave a moment before the others learn that the run is over.
_PARTING_SECONDS = 5


class RankMessages:
    """Holds the first error of any rank, in the launcher's key-value store. Without a store it holds nothing."""

    def __init__(self, store: Any = None, distributed: Distributed = SINGLE_PROCESS) -> None:
        self._store = store and store.clone()  # A connection that another thread waits on cannot be asked.
        self._rank = distributed.rank
        self._closed = threading.Event()
        # The first rank watches all the others, and they watch it.
        watched = range(1, distributed.size) if distributed.rank == 0 else [0]
        self._silent_polls = dict.fromkeys(watched, 0)

    def post(self, error: MilepostError) -> MilepostError:
        """Returns the first error. Once one rank has left, the others meet errors that only hide its cause."""
        if self._store:
            with suppress(dist.DistError):
                self._store.compare_set("error", "", pickle.dumps(error))
                return self._first_error() or error
        return error

    def watch(self, on_error: Callable[[MilepostError], None]) -> None:
        """Calls `on_error` from another thread once any rank has failed or vanished."""
        if not self._store:
            return
        # A question to a machine that has vanished never returns, so another thread counts the silence.
        for find_error in (self._poll, self._count_silence):
            threading.Thread(target=self._report, args=(find_error, on_error), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _report(
        self, find_error: Callable[[], MilepostError | None], on_error: Callable[[MilepostError], None]
    ) -> None:
        error = find_error()
        if error and not self._closed.is_set():
            self.close()
            on_error(error)

    def _poll(self) -> MilepostError | None:
        beats: dict[int, int] = {}
        try:
            while not self._closed.wait(POLL_SECONDS):
                if error := self._first_error():
                    return error
                self._store.add(f"beats/{self._rank}", 1)
                for rank in self._silent_polls:
                    count = self._store.add(f"beats/{rank}", 0)
                    if count != beats.get(rank):
                        beats[rank] = count
                        self._silent_polls[rank] = 0
        except dist.DistError:
            time.sleep(_PARTING_SECONDS)
        return _lost("The first machine has gone.")

    def _count_silence(self) -> MilepostError | None:
        """It is counted in polls, so that time spent suspended does not count."""
        while not self._closed.wait(POLL_SECONDS):
            for rank in self._silent_polls:
                self._silent_polls[rank] += 1
                if self._silent_polls[rank] * POLL_SECONDS > SILENCE_SECONDS:
                    return _lost(f"Rank {rank} has not answered for {format_duration(SILENCE_SECONDS)}.")
        return None

    def _first_error(self) -> MilepostError | None:
        return pickle.loads(self._store.get("error")) if self._store.check(["error"]) else None


def _lost(cause: str) -> MachineError:
    return MachineError(cause, "Start the launchers again, and the run goes on from its latest commit.")


def join() -> tuple[Distributed, RankMessages]:
    """Goes by torchrun's variables. The ranks that Milepost starts report their errors to the client directly."""
    rank, size, local_size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if size == 1:
        return SINGLE_PROCESS, RankMessages()
    store: Any
    listener = os.environ.get(LISTENER)
    if listener:
        port = int(os.environ["MASTER_PORT"])
        listen_fd = int(listener) if rank == 0 else None
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listen_fd)
    else:
        store = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))[0]
        store = dist.PrefixStore(agree_on_a_name(store, rank, size), store)
    if local_size < size:
        choose_interface(store, os.environ["MASTER_ADDR"], is_last_rank=rank == size - 1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    distributed = Distributed(rank, size, local_size)
    return distributed, RankMessages(None if listener else store, distributed)


def require_one_target(distributed: Distributed) -> None:
    """Otherwise a task that was given a run of its own would help with the first task's, and report success."""
    own = os.environ.get(TARGET)
    if own and any(distributed.any(distributed.broadcast(own) != own)):
        raise BadInputError(
            "The tasks of this srun were given different runs or settings, but together they would train one run.",
            "For a run in each task, start each as: env -u SLURM_STEP_NUM_TASKS milepost train ...",
        )


def agree_on_a_name(store: Any, rank: int, size: int) -> str:
    """Returns a new name that all ranks share, for the keys of this launch.

    torchrun's store outlives a restart with the old keys in it, and its count of restarts differs between machines.
    """
    name = secrets.token_hex(8)
    if rank != 0:
        store.set(f"milepost/asks/{rank}", name)
        name = str(store.get(f"milepost/answers/{name}"), "ascii")
        store.add(f"{name}/joined", 1)
        return name
    while store.add(f"{name}/joined", 0) < size - 1:
        for other in range(1, size):
            question = store.get(f"milepost/asks/{other}").decode()
            store.set(f"milepost/answers/{question}", name)
        time.sleep(POLL_SECONDS / 10)
    return name


def choose_interface(store: Any, master: str, *, is_last_rank: bool) -> None:
    """Has gloo listen on the interface that leads to the first machine.

    Gloo's own choice is the address of the host's name, and many systems map that name to loopback.
    """
    family, address = _resolve(master)
    if is_last_rank:
        store.set("master", address)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if ipaddress.ip_address(address).is_loopback:  # The first machine learns its address from one that has reached it.
        family, address = _resolve(store.get("master").decode())
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((address, 9))  # This only looks the route up, and sends nothing.
        own = route.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if own in (each.address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)[0]
    return family, str(address[0])
