"""Accounts for every second of a session."""

import threading
import time

from ...storage.run.spending import spent
from ...storage.run.state import RunState, TimeSpent


class Timesheet:
    """The thread that drives training says what it has waited for. Any thread may move that into an entry."""

    def __init__(self) -> None:
        self._since, self._unrecorded, self._lock = time.monotonic(), TimeSpent(), threading.Lock()

    def count(self, training: float = 0.0, **seconds: float) -> None:
        """Whatever else has passed since the last call is start-up. `training` waits for its commit or its loss."""
        since, self._since = self._since, time.monotonic()
        rest = max(0.0, self._since - since - training - sum(seconds.values()))
        with self._lock:
            self._unrecorded = self._unrecorded.plus(start_up=rest, **seconds)

    def added_to(self, state: RunState, **seconds: float) -> RunState:
        with self._lock:
            unrecorded, self._unrecorded = self._unrecorded, TimeSpent()
        return spent(state, **dict(unrecorded.plus(**seconds)))
