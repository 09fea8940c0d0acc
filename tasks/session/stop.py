"""One policy for when to stop: after so many steps or chunks, before a time limit, or on a signal."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from signal import Signals

from ...core.children import STOP_SIGNALS
from ...core.errors import BadInputError
from ...core.units import parse_duration
from ..setup.request import Reason, Request
from .loop import Budget

_EXIT_SECONDS = 4.0  # to release the claim and let Prefect record the run


class StoppedError(Exception):
    """Unwinds work that has nothing to commit, such as preparation, when it is time to stop."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Stop:
    def __init__(self, request: Request) -> None:
        for name in ("stop_after_steps", "stop_after_chunks"):
            if (bound := getattr(request, name)) is not None and bound < 1:
                raise BadInputError(f"{name} is {bound}.", "Give a positive number, or leave it out.")
        self.signal: Signals | None = None
        self.most_steps = request.stop_after_steps or math.inf
        self.paused = False
        self.pause_asked = False
        self.cancelled = False
        self._request, self.deadline = request, _deadline(request)
        self._outer: Stop | None = None

    @property
    def reason(self) -> Reason | None:
        """Why nothing more may be started, not even an evaluation."""
        if self.signal:
            return "paused" if self.paused else "signal"
        return "time_limit" if self.budget().seconds_left <= 0 else None

    def budget(self) -> Budget:
        return Budget(
            steps=self.most_steps,
            chunks=self._request.stop_after_chunks or math.inf,
            seconds_left=self.deadline - time.time() - _EXIT_SECONDS,
            whole_seconds=self.deadline - self._request.asked_at,
            signalled=bool(self.signal),
        )

    def spare_seconds(self) -> float:
        """Returns the time for which reporters may be waited for. A machine that is going down has none."""
        return 0.0 if self.signal and not self.paused else self.budget().seconds_left

    def cancel(self) -> None:
        """Stops as Ctrl-C does, for a person who has asked through Prefect."""
        self.cancelled, self.paused, self.signal = True, True, self.signal or signal.SIGTERM

    def suspend(self) -> None:
        """Stops as Ctrl-C does, for a person who has pressed Pause in Prefect and may press Resume."""
        self.paused = True
        self.preempt()

    def pause(self) -> None:
        """Stops as Ctrl-C does, for a person who has asked through the store."""
        self.pause_asked, self.paused, self.signal = True, True, self.signal or signal.SIGTERM

    def preempt(self) -> None:
        """Stops as SIGTERM does, for a cloud's notice or another machine's signal."""
        self.signal = self.signal or signal.SIGTERM

    def raise_if_stopped(self) -> None:
        if reason := self.reason:
            raise StoppedError(reason)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Takes over the stop signals. Only the main thread can, and elsewhere this does nothing."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS if in_main_thread}
        # A subscriber of one session may start another, and a signal is then meant for both.
        if isinstance(outer := getattr(previous.get(signal.SIGTERM), "__self__", None), Stop) and outer is not self:
            self._outer = outer
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.paused:
            raise KeyboardInterrupt
        self.signal = Signals(number)
        self.paused |= number == signal.SIGINT
        if self._outer:
            self._outer._on_signal(number, frame)


def _deadline(request: Request) -> float:
    deadline = math.inf
    if request.time_limit is not None:
        try:
            deadline = request.asked_at + parse_duration(request.time_limit)
        except ValueError as error:
            raise BadInputError(f"The time limit {error}.", "Give each number its unit.") from None
    if (slurm_end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit() and int(slurm_end):
        deadline = min(deadline, int(slurm_end))
    return deadline
