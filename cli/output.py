"""Writes results to stdout, and logs and progress to stderr.

Users' text goes through `printable`, so that it is never taken for markup or control codes. A reader that goes away,
or a log disk that is full, must not stop a run that is training, so such failed writes are dropped.
"""

import io
import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any, TypeVar

from pydantic import BaseModel
from rich.cells import cell_len, set_cell_size

from ..core.errors import MilepostError
from ..core.text import printable
from ..monitoring.events import Event, Started, Subscriber
from ..monitoring.progress import progress_bar, progress_log

Item = TypeVar("Item")

_closed_streams: set[str] = set()


class _StandardStream(io.FileIO):
    """This is stdout or stderr. Once its reader has gone, it discards what is written."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except ConnectionError:  # A pipe is broken, and a socket may be reset.
            _closed_streams.add(self.name)
            # The descriptor itself is replaced, since a trainer that starts later inherits it.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            return super().write(data)


def survive_closed_pipes() -> None:
    """Lets a command finish its work and exit with its own code, even if nobody reads its output.

    The streams are replaced because cyclopts, rich, Prefect and Python's own exit write to them too.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream:  # It is None after `2>&-`.
            raw = _StandardStream(stream.fileno(), "w", closefd=False)
            raw.name = name
            replacement = io.TextIOWrapper(
                raw if stream.write_through else io.BufferedWriter(raw),
                stream.encoding,
                stream.errors,
                line_buffering=stream.line_buffering,
                write_through=stream.write_through,
            )
            setattr(sys, name, replacement)


def until_stdout_closes(items: Iterable[Item]) -> Iterator[Item]:
    """Ends a long listing when its reader has gone, as in `milepost metrics RUN | head`."""
    return takewhile(lambda _: "stdout" not in _closed_streams, items)


class _Log(logging.Handler):
    """Writes each record to stderr, as a line of text or of JSON."""

    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        line = _as_json(record) if self.as_json else _as_text(record)
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except OSError:
            pass  # A full log disk is no reason to lose a chunk.


def _as_json(record: logging.LogRecord) -> str:
    line = {"time": record.created, "level": record.levelname.lower(), "message": record.getMessage()}
    fields = getattr(record, "fields", None)
    if fields:
        line |= fields.model_dump(mode="json")
    return json.dumps(line)


def _as_text(record: logging.LogRecord) -> str:
    stamp = "" if sys.stderr.isatty() else time.strftime("%H:%M:%S ", time.localtime(record.created))
    label = "Warning: " if record.levelno >= logging.WARNING else ""
    return f"{stamp}{label}{printable(record.getMessage())}"


_log = _Log()


def set_up_logging() -> None:
    logger = logging.getLogger("milepost")
    logger.addHandler(_log)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _log.as_json = False


@contextmanager
def watching() -> Iterator[list[Subscriber]]:
    """Subscribers for a session: a progress bar on a terminal, else the log's own lines."""
    with ExitStack() as stack:
        bars: list[Subscriber] = []

        def subscriber(event: Event) -> None:
            if isinstance(event, Started):
                _log.as_json = event.config.log.format == "json"
                if sys.stderr.isatty() and not _log.as_json and not bars:  # Stages share one bar.
                    bars.append(stack.enter_context(progress_bar()))
                    _log.addFilter(_is_not_progress)
                    stack.callback(_log.removeFilter, _is_not_progress)
            for bar in bars:
                bar(event)

        yield [subscriber]


def _is_not_progress(record: logging.LogRecord) -> bool:
    return record.name != progress_log.name


def say(text: str = "") -> None:
    print(printable(text))


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def show_json(value: BaseModel | Mapping[str, object] | Sequence[BaseModel]) -> None:
    print(json.dumps(value, default=lambda record: record.model_dump(mode="json")))


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(set_cell_size(cell, width) for cell, width in zip(line, widths, strict=True)).rstrip())


def show_fields(fields: Mapping[str, object]) -> None:
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown)) + 2
    for name, value in shown.items():
        say(name.ljust(width) + str(value).replace("\n", "\n" + " " * width))


def show_error(error: MilepostError) -> None:
    if _log.as_json:
        _log.emit(logging.makeLogRecord({"levelname": "ERROR", "msg": str(error)}))
    else:
        print(printable(f"Error: {error}"), file=sys.stderr)
