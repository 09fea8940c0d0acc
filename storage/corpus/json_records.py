"""JSON Lines and JSON arrays, read a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...core.errors import BadInputError
from .documents import MAX_RECORD_CHARACTERS, SkipCounter
from .streams import TextStream

_READ_CHARACTERS = 1 << 20
# Files joined with `cat` keep a byte-order mark at each seam.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is unambiguous


def is_json_lines(head: str) -> bool:
    """The content decides the layout: C4's `.json` files are JSON Lines."""
    is_array = re.match(r"\s*\[", head) and not re.match(r"\s*\[.*\]\r?\n\s*\[", head)
    return not is_array and not re.match(r"\s*\{\s*\n", head)


def holds_many_records(head: bytes) -> bool:
    """Tells an array of objects, or a line for each, from the single object of a settings file."""
    return bool(re.match(r"\s*(\[\s*\{|\{.*\}\s*\n\s*\{|\{.{1000})", head.decode("utf-8-sig", "ignore")))


def read_json(stream: TextStream, counter: SkipCounter) -> Iterator[tuple[int, Any]]:
    """Yields each record with the number of its line."""
    return _read_lines(stream, counter) if is_json_lines(stream.head) else _read_values(stream, counter)


def _read_lines(stream: TextStream, counter: SkipCounter) -> Iterator[tuple[int, Any]]:
    while True:
        number = stream.line
        if not (line := stream.readline(MAX_RECORD_CHARACTERS + 1)):
            return
        if len(line) > MAX_RECORD_CHARACTERS:
            if not counter.skip_bad_records:
                raise counter.too_long(number)
            while line and not line.endswith("\n"):
                line = stream.readline(_READ_CHARACTERS)
            counter.bad_record(number, "too long")
        elif line := line.lstrip("\ufeff").strip():
            try:
                record = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                counter.bad_record(number, f"this is not valid JSON ({_problem(error)})")
            else:
                yield number, record


def _read_values(stream: TextStream, counter: SkipCounter) -> Iterator[tuple[int, Any]]:
    """The items of one array, or objects that each span several lines."""
    text, at, line = "", 0, 1
    started = in_array = False
    while True:
        gap = _BETWEEN_RECORDS.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at < len(text):
            if (text[at] == "[" and not started) or (text[at] == "]" and in_array):
                started, in_array, at = True, text[at] == "[", at + 1
                continue
            started = True
            try:
                record, end = _DECODER.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                failure = error
            else:
                yield line, record
                line, at = line + text.count("\n", at, end), end
                continue
        if len(text) - at > MAX_RECORD_CHARACTERS and _may_go_on(failure, text):
            raise counter.too_long(line)
        wanted = at == len(text) or _may_go_on(failure, text)
        if wanted and (more := stream.read(max(_READ_CHARACTERS, len(text) - at))):
            text, at = text[at:] + more, 0
        elif at < len(text):
            line += text.count("\n", at, getattr(failure, "pos", at))
            raise _broken(counter.place(line), _problem(failure))
        elif in_array:
            raise _broken(counter.place(line), "the file ends before its array does")
        else:
            return


def _may_go_on(error: Exception, text: str) -> bool:
    """Says whether the text read so far may just end in the middle of a good record."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos > len(text) - 16
    )


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:80]


def _broken(place: str, problem: str) -> BadInputError:
    return BadInputError(
        f"{place}: this is not valid JSON ({problem}).",
        "Correct it, or copy the file again if it is truncated. Only in JSON Lines can a bad record be skipped.",
    )
