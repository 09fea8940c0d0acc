"""Sends our log to Prefect's."""

import contextvars
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun

from ..core.errors import MilepostError
from ..core.text import printable
from ..tasks.session.stop import StoppedError


def _without_expected_tracebacks(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(error := record.exc_info[1], MilepostError | StoppedError | CancelledRun):
        text = f"Stopped: {error}." if isinstance(error, StoppedError) else printable(str(error))
        record.msg, record.args, record.exc_info = "%s", (text,), None
    return True


_flows: list[contextvars.Context] = []
"""The contexts of the flows that are running in this process."""
_joining = threading.Lock()


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A plain thread has no context, and so would send its lines to a server other than the flow's.
        for context in [contextvars.copy_context()] if FlowRunContext.get() else _flows[-1:]:
            context.copy().run(lambda: get_run_logger().log(record.levelno, "%s", printable(record.getMessage())))


_undo = ExitStack()


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Our log, the trainer's lines included, goes to the log of the task that is running."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_without_expected_tracebacks)  # It stays: Prefect logs after we have left.
    ours, context = logging.getLogger("milepost"), contextvars.copy_context()
    with _joining:
        if not _flows:
            ours.addHandler(handler := _Forward())
            _undo.callback(ours.removeHandler, handler)
            _undo.callback(ours.setLevel, ours.level)
            _undo.callback(setattr, ours, "propagate", ours.propagate)
            ours.setLevel(ours.level or logging.INFO)
            ours.propagate = False  # Prefect's console would print each line twice.
        _flows.append(context)
    try:
        yield
    finally:
        with _joining:
            _flows[:] = [other for other in _flows if other is not context]
            if not _flows:
                _undo.close()
