"""Tells whether the process that holds a run is still alive.

The holder rewrites a heartbeat file every few seconds, and is taken for dead when that file grows old by the store's
clock. On the same machine, its process is looked up too. The answer can be wrong, as for a frozen process. That only
wastes work: it is the ledger that stops two processes from both committing.
"""

import os
import socket
from pathlib import Path

import psutil

from ...core.records import Record
from ..store import Store
from . import layout
from .ledger import Head
from .state import Claim

BEAT_SECONDS = 5.0
"""The time between two heartbeats."""
SILENCE_SECONDS = 60.0
"""A holder is taken for dead after this long without a write. It allows for a slow store and many missed beats."""

# A process's start time is derived from the boot time, which can shift by a second between two readings.
_START_TIME_TOLERANCE_SECONDS = 2


class Beat(Record):
    """The content of a heartbeat file."""

    count: int
    step: int
    """The last step trained, which may not be committed yet."""
    uncommitted_seconds: float
    slot: int | None = None
    other_seconds: float = 0.0
    """Time spent on anything but steps since the entry in `slot`."""


def claim_for(token: str) -> Claim:
    """Describes this process as the holder of a run."""
    started = psutil.Process().create_time()
    return Claim(token=token, host=socket.gethostname(), boot=_boot(), pid=os.getpid(), process_started=started)


def _boot() -> str:
    """Identifies the boot and PID namespace, since containers can share a host name and a reboot reuses ids."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:  # This is not Linux.
        return str(round(psutil.boot_time()))
    return f"{boot_id}/{pid_namespace}"


def process_exists(claim: Claim) -> bool | None:
    """Says whether the holder's process is running. Returns None if we cannot look, as on another host."""
    if claim.host != socket.gethostname() or claim.boot != _boot():
        return None
    try:
        process = psutil.Process(claim.pid)
        is_same_process = abs(process.create_time() - claim.process_started) < _START_TIME_TOLERANCE_SECONDS
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def silence(store: Store, head: Head, claim: Claim) -> float:
    """Returns the seconds since the holder last wrote, by the store's clock."""
    ages = [store.age(layout.heartbeat_path(claim.token)), store.age(layout.entry_path(head.next_slot - 1))]
    return min((age for age in ages if age is not None), default=float("inf"))


def is_alive(store: Store, head: Head, claim: Claim) -> bool:
    if process_exists(claim) is False:
        return False
    return silence(store, head, claim) < SILENCE_SECONDS


def last_beat(store: Store, claim: Claim) -> Beat | None:
    return store.read_record(layout.heartbeat_path(claim.token), Beat)
