"""What others tell a run through its store without holding it: to pause, and that it has a schedule."""

from typing import NamedTuple

from ...core.records import Record
from ..store import Store, seal
from . import layout
from .ledger import Head
from .state import RunState

_SCHEDULE = "schedule.json"


class Scheduled(Record):
    run: str
    """A copy of the run, which has another URL, has no schedule."""
    gap_seconds: float
    """This is the longest time between two ticks."""


class Controls(NamedTuple):
    pause_asked: bool = False
    schedule: Scheduled | None = None


def read_controls(store: Store, head: Head) -> Controls:
    names = store.names(layout.CONTROL)
    schedule = read_schedule(store) if _SCHEDULE in names else None
    return Controls(bool(head.newest and _pause_name(head.newest.entry.writer) in names), schedule)


def _pause_name(token: str) -> str:
    return f"pause-{token}"


def ask_to_pause(store: Store, token: str) -> None:
    """The request names one writer. It lapses at the next claim, so it never stops a later start."""
    store.write(f"{layout.CONTROL}/{_pause_name(token)}", b"")


def is_asked_to_pause(store: Store, token: str) -> bool:
    return store.age(f"{layout.CONTROL}/{_pause_name(token)}") is not None


def with_pause(store: Store, head: Head, state: RunState) -> RunState:
    """Honours a request that the last holder did not live to see."""
    asked = head.newest and not state.finished and is_asked_to_pause(store, head.newest.entry.writer)
    return state.replace(phase="paused") if asked else state


def withdraw_request(store: Store, token: str) -> None:
    store.delete(f"{layout.CONTROL}/{_pause_name(token)}")


def read_schedule(store: Store) -> Scheduled | None:
    schedule = store.read_record(f"{layout.CONTROL}/{_SCHEDULE}", Scheduled)
    return schedule if schedule and schedule.run == store.url else None


def note_schedule(store: Store, gap_seconds: float) -> None:
    store.write(f"{layout.CONTROL}/{_SCHEDULE}", seal(Scheduled(run=store.url, gap_seconds=gap_seconds)))


def schedule_age(store: Store) -> float:
    return store.age(f"{layout.CONTROL}/{_SCHEDULE}") or 0.0


def forget_schedule(store: Store) -> None:
    store.delete(f"{layout.CONTROL}/{_SCHEDULE}")
