"""Carries an error from one rank to the rest when no collective can, and notices a rank that has vanished."""

import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ...core.errors import MachineError, MilepostError
from ...core.units import format_duration
from ...model.training.distributed import ALONE, Distributed

POLL_SECONDS = 0.5
SILENCE_SECONDS = 180
_PARTING_SECONDS = 5  # The first rank may leave a moment before the others learn that the run is over.


class Noticeboard:
    """Holds the first error of any rank, in the launcher's key-value store. Without a store it holds nothing."""

    def __init__(self, store: Any = None, distributed: Distributed = ALONE) -> None:
        self._store = store and store.clone()  # A connection that another thread waits on cannot be asked.
        self._rank, self._closed = distributed.rank, threading.Event()
        self._silent_polls = dict.fromkeys([0] if distributed.rank else range(1, distributed.size), 0)
        """The first rank watches all the others, and they watch it."""

    def post(self, error: MilepostError) -> MilepostError:
        """Returns the first error. Once one rank has left, the others meet errors that only hide its cause."""
        if self._store:
            with suppress(dist.DistError):
                self._store.compare_set("error", "", pickle.dumps(error))
                return self._first() or error
        return error

    def watch(self, on_error: Callable[[MilepostError], None]) -> None:
        """A rank that waits in a collective would never learn that its peer has failed."""
        # A question to a machine that has vanished never returns, so another thread counts the silence.
        for work in (self._poll, self._count_silence) if self._store else ():
            threading.Thread(target=lambda work=work: self._report(work(), on_error), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _report(self, error: MilepostError | None, on_error: Callable[[MilepostError], None]) -> None:
        if error and not self._closed.is_set():
            self.close()
            on_error(error)

    def _poll(self) -> MilepostError | None:
        beats: dict[int, int] = {}
        try:
            while not self._closed.wait(POLL_SECONDS):
                if error := self._first():
                    return error
                self._store.add(f"beats/{self._rank}", 1)
                for rank in self._silent_polls:
                    if (count := self._store.add(f"beats/{rank}", 0)) != beats.get(rank):
                        beats[rank], self._silent_polls[rank] = count, 0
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

    def _first(self) -> MilepostError | None:
        return pickle.loads(self._store.get("error")) if self._store.check(["error"]) else None


def _lost(cause: str) -> MachineError:
    return MachineError(cause, "Start the launchers again, and the run goes on from its latest commit.")
