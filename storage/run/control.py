"""Messages to a run from processes that do not hold it: a request to pause, and a note that it has a schedule.

Only the holder may write to the ledger, so these are small files under `control/`. Nothing is pushed: the holder sees
a request only when it next looks.
"""

from typing import NamedTuple

from ...core.records import Record
from ..store import Store, seal
from . import layout
from .ledger import Head
from .state import RunState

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
