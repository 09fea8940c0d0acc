"""Sends Milepost's log to Prefect, so that each line shows under its flow run or task run.

A handler on the `milepost` logger forwards each record. The catch is that the logger belongs to the whole process,
while several flows may run in it. So the first flow to start installs the handler, and the last to end removes it.
"""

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
from ..runtime.session.stop import StoppedError

_flow_contexts: list[contextvars.Context] = []
"""The contexts of the flows that are running in this process."""
_flow_contexts_lock = threading.Lock()
_restore_logger = ExitStack()


def _without_expected_tracebacks(record: logging.LogRecord) -> bool:
    """A filter that keeps every record, but shows our own errors and a stop as a message with no traceback."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, MilepostError | StoppedError | CancelledRun):
        text = f"Stopped: {error}." if isinstance(error, StoppedError) else printable(str(error))
        record.msg = "%s"
        record.args = (text,)
        record.exc_info = None
    return True


class _PrefectHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        def send() -> None:
            get_run_logger().log(record.levelno, "%s", printable(record.getMessage()))

        # A plain thread has no context, and would send its lines to another server. It borrows the newest flow's.
        contexts = [contextvars.copy_context()] if FlowRunContext.get() else _flow_contexts[-1:]
        for context in contexts:
            context.copy().run(send)


def _install_handler() -> None:
    logger = logging.getLogger("milepost")
    handler = _PrefectHandler()
    logger.addHandler(handler)
    _restore_logger.callback(logger.removeHandler, handler)
    _restore_logger.callback(logger.setLevel, logger.level)
    _restore_logger.callback(setattr, logger, "propagate", logger.propagate)
    logger.setLevel(logger.level or logging.INFO)
    logger.propagate = False  # Prefect's console would print each line twice.


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Our log, the trainer's lines included, goes to the log of the task that is running."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_without_expected_tracebacks)  # It stays: Prefect logs after we have left.
    context = contextvars.copy_context()
    with _flow_contexts_lock:
        if not _flow_contexts:
            _install_handler()
        _flow_contexts.append(context)
    try:
        yield
    finally:
        with _flow_contexts_lock:
            # Contexts compare by content, so `remove` could take another flow's.
            _flow_contexts[:] = [other for other in _flow_contexts if other is not context]
            if not _flow_contexts:
                _restore_logger.close()
