"""Flows that workers start on one machine use its devices one at a time, in the order in which they came.

A place in the queue is a locked file, so it is given up the moment its process dies. Prefect's own limits keep
a dead run's slot for minutes, and crash a healthy one after an outage.
"""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prefect.settings import get_current_settings

from ...core.errors import BusyError
from ...storage.store import digest_of
from ...tasks.tracking import names

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


@contextmanager
def turn(run: str, raise_if_stopped: Callable[[], None], *, take_over: bool = False) -> Iterator[None]:
    """A run has one place at most, so its ticks cannot pile up behind another run."""
    devices = digest_of([socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")])[:12]
    folder, key = get_current_settings().home / "milepost-turns" / devices, names.key(run)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _queue(folder) as places:
            own = [place for place in places if place.suffix == f".{key}"]
            if own and not take_over:
                raise BusyError(f"{run} is training or waiting its turn on this machine.", "Leave it, or take it over.")
            number = _number(own[0]) if own else 1 + max(map(_number, places), default=0)
            ours = folder / f"{number:012}-{os.getpid()}-{time.monotonic_ns()}.{key}"
            fcntl.flock(stack.enter_context(ours.open("w")), fcntl.LOCK_EX)
        announced = False
        while ahead := _first_before(folder, number):
            if not announced:
                log.info("Waiting for this machine's devices, which %s is using.", ahead.suffix[1:])
                announced = True
            raise_if_stopped()
            time.sleep(_POLL_SECONDS)
        yield


def _number(place: Path) -> int:
    return int(place.name.partition("-")[0])


def _first_before(folder: Path, number: int) -> Path | None:
    with _queue(folder) as places:
        return next((place for place in places if _number(place) < number), None)


@contextmanager
def _queue(folder: Path) -> Iterator[list[Path]]:
    """The places that are held, in order. Nobody joins meanwhile."""
    with (folder / "lock").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        held = []
        for place in sorted(folder.glob("[0-9]*-*")):
            with place.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    place.unlink()
                except BlockingIOError:
                    held.append(place)
        yield held
