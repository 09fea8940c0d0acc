"""One policy for when to stop: after so many steps or chunks, before a time limit, or on a warning."""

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

_EXIT_SECONDS = 4.0  # to release the claim and let Prefect record the run
_UPLOAD_MARGIN = 1.5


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
        self.steps_left: float = request.stop_after_steps or math.inf
        self.chunks_left: float = request.stop_after_chunks or math.inf
        self.signal: Signals | None = None
        self.paused = False
        self.out_of_time = False
        self._deadline = _deadline(request)
        self._whole_seconds = self._deadline - request.asked_at

    @property
    def reason(self) -> Reason | None:
        """Why nothing more may be started, not even an evaluation."""
        if self.signal:
            return "paused" if self.paused else "signal"
        return "time_limit" if self.out_of_time or self.seconds_left() <= 0 else None

    @property
    def bound_reached(self) -> bool:
        return min(self.steps_left, self.chunks_left) <= 0

    def seconds_left(self, upload_seconds: float = 0.0) -> float:
        """For work after which an upload that last took `upload_seconds` must still fit."""
        return self._deadline - time.time() - _EXIT_SECONDS - _UPLOAD_MARGIN * upload_seconds

    def is_mostly_filled_by(self, step_seconds: float, upload_seconds: float) -> bool:
        """Whether a chunk of one step needs over half of the whole time limit."""
        return step_seconds + _UPLOAD_MARGIN * upload_seconds > self._whole_seconds / 2

    def count_chunk(self, steps: int) -> None:
        self.steps_left -= steps
        self.chunks_left -= bool(steps)

    def raise_if_stopped(self) -> None:
        if reason := self.reason:
            raise StoppedError(reason)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Takes over the warning signals. Only the main thread can, and elsewhere this does nothing."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self.paused:
            raise KeyboardInterrupt
        self.signal = Signals(number)
        self.paused |= number == signal.SIGINT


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
