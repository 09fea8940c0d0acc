"""Drives the trainer from the flow's process, which stays free to notice signals and hangs."""

import logging
import signal
import socket
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import overload

from ...core.errors import MilepostError, TrainerError
from ...core.records import Evaluation, StepRow
from ...core.units import format_duration
from ...storage.run.checkpoints import Saved
from ..control.children import spawn
from .protocol import Evaluate, Halt, Load, Loaded, Note, Reply, Request, Save, Train, Trained

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_STDERR = 2  # stdout is kept for a command's result


class Trainer:
    def __init__(
        self, should_halt: Callable[[], bool], on_row: Callable[[StepRow], None], stall_seconds: float
    ) -> None:
        self._should_halt, self._on_row, self._stall_seconds = should_halt, on_row, stall_seconds
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def start(self) -> None:
        """Returns at once, so that torch is imported while other things are done."""
        if not self._child:
            ours, theirs = socket.socketpair()
            with theirs:
                process = spawn("milepost.tasks.trainer.process", theirs.fileno(), {}, _STDERR)
            self._child = process, Connection(ours.detach())

    def close(self) -> None:
        """Whatever it holds is either committed or unwanted, so it is simply killed."""
        if self._child:
            (process, connection), self._child = self._child, None
            process.kill()
            process.wait()
            connection.close()

    @overload
    def ask(self, request: Load) -> Loaded: ...
    @overload
    def ask(self, request: Train) -> Trained: ...
    @overload
    def ask(self, request: Save) -> Saved: ...
    @overload
    def ask(self, request: Evaluate) -> Evaluation | None: ...
    def ask(self, request: Request) -> object:
        self.start()
        assert self._child
        process, connection = self._child
        try:
            connection.send(request)
            reply = self._await_reply(connection)
        except (EOFError, ConnectionError):
            reply = _death(process.wait())
        if isinstance(reply, TrainerError):
            self.close()
        if isinstance(reply, MilepostError):
            raise reply
        return reply

    def _await_reply(self, connection: Connection) -> object:
        halted = False
        # Silence is counted in ticks, so that time spent suspended does not make the trainer look hung.
        silent_ticks = 0
        while silent_ticks * _TICK_SECONDS < self._stall_seconds:
            if not halted and (halted := self._should_halt()):
                connection.send(Halt())
            if not connection.poll(_TICK_SECONDS):
                silent_ticks += 1
                continue
            silent_ticks = 0
            match message := connection.recv():
                case Reply():
                    return message.value
                case StepRow():
                    self._on_row(message)
                case Note():
                    log.log(message.level, "%s", message.text)
        return TrainerError(
            f"The trainer made no progress for {format_duration(self._stall_seconds)}.",
            "If a step really takes that long, raise chunk.stall_minutes.",
        )


def _death(code: int) -> TrainerError:
    if code == -signal.SIGKILL:
        return TrainerError(
            "The trainer was killed, perhaps by the system for want of memory.",
            "If it happens again, lower hardware.micro_batch_rows.",
        )
    how = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
    return TrainerError(f"The trainer crashed with {how}.", "Run again to continue from the latest commit.")
