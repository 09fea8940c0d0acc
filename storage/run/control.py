"""How a run's holder and other processes hear of each other: heartbeats, requests to pause, and a note of a schedule.

Only the holder may write to the ledger, so these are small files beside it, which each side polls. The holder rewrites
its heartbeat every few seconds, and is taken for dead when that file grows old by the store's clock. That can be wrong,
as for a frozen process, but it only wastes work: it is the ledger that stops two processes from both committing.
"""

import os
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from ...core.records import Record
from ..store import Store, seal
from . import layout
from .ledger import Head
from .state import Claim, RunState

BEAT_SECONDS = 5.0
"""The time between two heartbeats."""
SILENCE_SECONDS = 60.0
"""A holder is taken for dead after this long without a write. It allows for a slow store and many missed beats."""

# A process's start time is derived from the boot time, which can shift by a second between two readings.
_START_TIME_TOLERANCE_SECONDS = 2


class Heartbeat(Record):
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


def last_heartbeat(store: Store, claim: Claim) -> Heartbeat | None:
    return store.read_record(layout.heartbeat_path(claim.token), Heartbeat)


_SCHEDULE_NAME = "schedule.json"
_SCHEDULE_PATH = f"{layout.CONTROL}/{_SCHEDULE_NAME}"


class Scheduled(Record):
    run: str
    """The URL that was scheduled. A copy of the run has this file too, but another URL, and so no schedule."""
    gap_seconds: float
    """The longest time between two ticks of the schedule."""


class Controls(NamedTuple):
    pause_asked: bool = False
    schedule: Scheduled | None = None


def read_controls(store: Store, head: Head) -> Controls:
    names = store.names(layout.CONTROL)
    pause_asked = head.newest is not None and _pause_name(head.newest.entry.writer) in names
    schedule = read_schedule(store) if _SCHEDULE_NAME in names else None
    return Controls(pause_asked, schedule)


def _pause_name(token: str) -> str:
    return f"pause-{token}"


def _pause_path(token: str) -> str:
    return f"{layout.CONTROL}/{_pause_name(token)}"


def ask_to_pause(store: Store, token: str) -> None:
    """Asks the writer with this token to pause. The next holder has another token, so a later start is not stopped."""
    store.write(_pause_path(token), b"")


def is_asked_to_pause(store: Store, token: str) -> bool:
    return store.age(_pause_path(token)) is not None


def with_pause(store: Store, head: Head, state: RunState) -> RunState:
    """Marks the state as paused if the last holder was asked to pause, and died before it could."""
    if head.newest and not state.finished and is_asked_to_pause(store, head.newest.entry.writer):
        return state.replace(phase="paused")
    return state


def withdraw_request(store: Store, token: str) -> None:
    store.delete(_pause_path(token))


def read_schedule(store: Store) -> Scheduled | None:
    schedule = store.read_record(_SCHEDULE_PATH, Scheduled)
    if schedule and schedule.run == store.url:
        return schedule
    return None


def note_schedule(store: Store, gap_seconds: float) -> None:
    store.write(_SCHEDULE_PATH, seal(Scheduled(run=store.url, gap_seconds=gap_seconds)))


def schedule_age(store: Store) -> float:
    """Returns the seconds since the schedule was set, or 0 if there is none."""
    return store.age(_SCHEDULE_PATH) or 0.0


def forget_schedule(store: Store) -> None:
    store.delete(_SCHEDULE_PATH)
