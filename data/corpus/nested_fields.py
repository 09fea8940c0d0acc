"""Finds text at any depth of a record, and the paths that name it, such as `data.paragraphs.context`.

`values_at` reads what a `text_field` with dots names. `strings_in` goes the other way, so that an error can suggest
such a path. A path goes through every item of a list by itself, and `*` stands for every value of an object.

Telling text from ids, dates and encoded data is a guess. It decides whether a source is refused and what an error
suggests, and never changes the text that is read.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from .documents import BadRecordError, field_of

Path = tuple[str, ...]
EVERY = "*"

_MIN_TEXT_BYTES = 20
"""Anything shorter is a label or a name."""
_MAX_DIGIT_SHARE = 0.3
"""A string with a larger share of digits is a date or a list of numbers."""
_MAX_NAMED_KEYS = 50
"""An object with more keys than this is a table whose keys are ids."""
_TURN_CONTENT_FIELDS = ("content", "tool_calls", "function_call")
_MAX_NESTING = 32
"""No data set has its text deeper than this, and the search is recursive."""
_JUDGED_CHARACTERS = 1000
"""A string is judged by its start, so that a long one costs no more."""

_TAG = re.compile(r"</?[A-Za-z][^<>]{0,500}>")
_IDENTIFIER = re.compile(r"\w+://\S+|(?=.*[\d/_]|.*\.\w)[\w./:@-]+|[\d :.+/TZ-]+", re.ASCII)
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/]{60,}")
_ID_KEY = re.compile(r"\d+|[0-9a-f-]{20,}")


def is_identifier(string: str) -> bool:
    """Recognises an id, a URL, a file's name, a version or a date."""
    return len(string) < _JUDGED_CHARACTERS and bool(_IDENTIFIER.fullmatch(string))


def encoded_length(string: str) -> int:
    """Counts the characters that are base 64. A run without digits or without both cases may be DNA, or a number."""
    length = 0
    for run in _BASE64_RUN.findall(string):
        has_both_cases = run != run.lower() and run != run.upper()
        if has_both_cases and not run.isalpha():
            length += len(run)
    return length


def text_in(string: str) -> str:
    """Returns the part of a field's value that a person would call text."""
    if len(string.encode(errors="replace")) < _MIN_TEXT_BYTES or is_identifier(string):
        return ""
    if string.startswith(("{'", '{"', "[{", '["', "['", "[[")):  # Tables often hold their metadata as JSON.
        try:
            return "".join(text_in(inner) for _, inner in strings_in(json.loads(string)))
        except (ValueError, RecursionError):
            return ""
    start = string[:_JUDGED_CHARACTERS]
    digits = sum(map(start.count, "0123456789"))
    if digits > _MAX_DIGIT_SHARE * len(start) or encoded_length(start) > len(start) / 2:
        return ""
    return _TAG.sub("", string)


def are_turns(value: Any) -> bool:
    """Says whether `value` is a conversation in the form of ShareGPT or OpenAI, going by its first item."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = {str(key).strip().lower() for key in value[0]}
    return {"from", "value"} <= keys or ("role" in keys and not keys.isdisjoint(_TURN_CONTENT_FIELDS))


def strings_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Yields each string with the path that would read it."""
    if isinstance(value, str):
        yield path, value
    elif len(path) > _MAX_NESTING:
        return
    elif are_turns(value):
        for turn in value:
            for _, string in strings_in(turn, path):
                yield path, string  # A conversation is read whole, so its strings share its path.
    elif isinstance(value, list):
        # Without a second part, the path would name a list of turns.
        inner = (*path, EVERY) if len(path) == 1 else path
        for item in value:
            yield from strings_in(item, path if isinstance(item, dict) else inner)
    elif isinstance(value, dict):
        has_ids = len(value) > _MAX_NAMED_KEYS or all(_ID_KEY.fullmatch(str(key)) for key in value)
        for key, item in value.items():
            yield from strings_in(item, (*path, EVERY if has_ids else str(key)))


def values_at(record: Any, path: Path) -> list[Any]:
    """Returns every value that `path` leads to. Some items of a list may lack a field, but not all."""
    values = [record]
    for name in path:
        if name == EVERY:
            values = [item for value in values for item in _values_of(value)]
            continue
        objects = [item for value in values for item in _flattened(value) if isinstance(item, dict)]
        fields = [field_of(item, name, required=False) for item in objects]
        values = [value for value in fields if value is not None]
        if objects and not values and not any(name in item for item in objects):
            raise BadRecordError(f"the field {'.'.join(path)!r} is missing")
    return values


def _values_of(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else [value]


def _flattened(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    return [item for inner in value for item in _flattened(inner)]
