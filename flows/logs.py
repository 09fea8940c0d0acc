"""Sends our log to Prefect's."""

import contextvars
import logging
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Our log, the trainer's lines included, goes to the log of the task that is running."""
    flow_context = contextvars.copy_context()
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_without_expected_tracebacks)  # it stays: Prefect logs after we have left

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # A plain thread has no context, and so would send its lines to a server other than the flow's.
            context = contextvars.copy_context() if FlowRunContext.get() else flow_context.copy()
            context.run(lambda: get_run_logger().log(record.levelno, "%s", printable(record.getMessage())))

    ours, handler = logging.getLogger("milepost"), Forward()
    level, propagate = ours.level, ours.propagate
    ours.addHandler(handler)
    ours.setLevel(level or logging.INFO)
    ours.propagate = False  # Prefect's console would print each line twice
    try:
        yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)
        ours.propagate = propagate
