"""Whether a run's holder is alive. This only saves wasted work: the ledger is what keeps a run safe."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from ...core.records import Record
from ..store import Store
from . import layout
from .ledger import Head
from .state import Claim

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0


class Beat(Record):
    count: int
    step: int
    """The last one trained, which may not be committed yet."""
    uncommitted_seconds: float
    slot: int | None = None
    other_seconds: float = 0.0
    """This much time has gone into anything but steps since the entry in `slot`."""


def claim_for(token: str) -> Claim:
    started = psutil.Process().create_time()
    return Claim(token=token, host=socket.gethostname(), boot=_boot(), pid=os.getpid(), process_started=started)


def _boot() -> str:
    """Containers can share a host name, and a reboot reuses process ids."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return str(round(psutil.boot_time()))


def process_exists(claim: Claim) -> bool | None:
    """Returns None if the holder is on another host, where we cannot look."""
    if (claim.host, claim.boot) != (socket.gethostname(), _boot()):
        return None
    try:
        process = psutil.Process(claim.pid)
        return abs(process.create_time() - claim.process_started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def silence(store: Store, head: Head, claim: Claim) -> float:
    """Returns the seconds since the holder last wrote, by the store's clock."""
    paths = (layout.heartbeat_path(claim.token), layout.entry_path(head.next_slot - 1))
    return min((age for path in paths if (age := store.age(path)) is not None), default=float("inf"))


def is_alive(store: Store, head: Head, claim: Claim) -> bool:
    return process_exists(claim) is not False and silence(store, head, claim) < SILENCE_SECONDS


def last_beat(store: Store, claim: Claim) -> Beat | None:
    return store.read_record(layout.heartbeat_path(claim.token), Beat)
