"""A queue for one machine's devices, so that the flows which workers start there train one at a time, in order.

Prefect's own concurrency limits keep a dead run's slot for minutes, and crash a healthy one after an outage. So a place
in this queue is a locked file, which is given up the moment its process dies. The file's name starts with its position
and ends with the key of its run.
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

from ..core.errors import BusyError
from ..monitoring import names
from ..storage.store import digest_of

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


@contextmanager
def turn(run: str, raise_if_stopped: Callable[[], None], *, take_over: bool = False) -> Iterator[None]:
    """Waits for the devices, and holds them. A run has one place at most, so its ticks cannot pile up."""
    devices = digest_of([socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")])[:12]
    folder = get_current_settings().home / "milepost-turns" / devices
    folder.mkdir(parents=True, exist_ok=True)
    key = names.key(run)
    with ExitStack() as stack:
        with _locked_queue(folder) as places:
            places_of_run = [place for place in places if place.suffix == f".{key}"]
            if not places_of_run:
                position = 1 + max(map(_position, places), default=0)
            elif take_over:
                position = _position(places_of_run[0])
            else:
                raise BusyError(f"{run} is training or waiting its turn on this machine.", "Leave it, or take it over.")
            our_place = folder / f"{position:012}-{os.getpid()}-{time.monotonic_ns()}.{key}"
            lock_file = stack.enter_context(our_place.open("w"))
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        announced = False
        while ahead := _first_before(folder, position):
            if not announced:
                log.info("Waiting for this machine's devices, which %s is using.", ahead.suffix[1:])
                announced = True
            raise_if_stopped()
            time.sleep(_POLL_SECONDS)
        yield


def _position(place: Path) -> int:
    return int(place.name.partition("-")[0])


def _first_before(folder: Path, position: int) -> Path | None:
    with _locked_queue(folder) as places:
        return next((place for place in places if _position(place) < position), None)


@contextmanager
def _locked_queue(folder: Path) -> Iterator[list[Path]]:
    """Yields the places that are held, in order, and lets nobody join meanwhile."""
    with (folder / "lock").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        held = []
        for place in sorted(folder.glob("[0-9]*-*")):
            with place.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    place.unlink()  # Nobody had it locked, so its flow has ended.
                except BlockingIOError:
                    held.append(place)
        yield held
