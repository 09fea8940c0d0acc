"""What every reader yields: passages of text, and conversations.

A document may be larger than memory, so it is passed on as a series of passages. They are cut before a space, where
the tokenizer would start a new token anyway. Only a very long stretch without a space is cut elsewhere.

A reader never drops anything in silence. It tells a `SkipCounter`, which counts it or raises an error with its place.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...core.errors import BadInputError

MAX_RECORD_CHARACTERS = 64_000_000
"""This limits one JSON record or table cell. War and Peace has 3 million. Plain text streams, with no limit."""

MAX_CONVERSATION_CHARACTERS = 4_000_000
"""About a million tokens. A conversation is tokenized whole, which takes far more memory than text."""

PASSAGE_CHARACTERS = 1 << 15
"""A passage ends at the first safe cut after this many characters. This bounds the memory that tokenizing it takes."""
LONGEST_PASSAGE_CHARACTERS = 1 << 18
"""A passage with no safe cut is cut here."""

# Tokenizers start a new word at a single space, so a cut there leaves the tokens as they were.
_SAFE_CUT = re.compile(r"\S(?= \S)")
SURROGATE = re.compile("[\ud800-\udfff]")
BAD_RECORDS = "bad records"
EMPTY_TEXTS = "empty texts"
WITHOUT_AN_ANSWER = "conversations without an assistant's text"
FILTERED = "records that do not pass `where`"
EXAMPLE_CHARACTERS = 120
"""An example of what was left out is cut to about a line."""
NOT_UTF8 = "this is not valid UTF-8 (for another encoding, set `encoding` on the source, as in cp1252)"


class Passage(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    ends_document: bool
    starts_document: bool = True
    number: int = 0
    """The number of its record's line or row in the file. It is 0 in plain text, which has no records."""


class MarkedPassage(Passage):
    """A passage in which text that spells a special token is read as that token."""

    __slots__ = ()


class Turn(NamedTuple):
    role: str
    content: str
    trained: bool = True
    """False for an assistant's turn that is only context, such as one with the weight 0."""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    other: Mapping[str, Any] = {}
    """The turn's remaining fields, such as `name`, which a chat template may read."""


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]
    number: int
    """The number of its line or row in the file."""
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def texts(self) -> Iterator[str]:
        """Yields every string that a chat template could render."""
        for turn in self.turns:
            yield from (turn.role, turn.content, turn.reasoning)
            for value in (turn.tool_calls, turn.other):
                if value:
                    yield json.dumps(value, ensure_ascii=False, default=str)
        for tool in self.tools:
            yield json.dumps(tool, ensure_ascii=False, default=str)


class BadRecordError(ValueError):
    """One record cannot be read, though those after it may be."""


@dataclass
class SkipCounter:
    """Counts what a file's reader leaves out, and decides whether a bad record stops it."""

    url: str
    skip_bad_records: bool
    unit: str = "line"
    count_before: Callable[[], int] = lambda: 0
    """Counts the lines or rows before the range that is being read. That is slow, so only an error calls it."""
    skipped: Counter[str] = field(default_factory=Counter)
    filtered_example: str = ""
    """The first record that did not pass `where`, with the reason."""
    lines: int = 0
    """The lines in a range of JSON, once all of it is read. The next range numbers its own from 1."""

    def place(self, number: int) -> str:
        return f"{self.url}, {self.unit} {self.count_before() + number}"

    def bad_record(self, number: int, problem: object) -> None:
        if not self.skip_bad_records:
            raise BadInputError(
                f"{self.place(number)}: {problem}.",
                "Correct it, or set `bad_records: skip` on this source to count such records and go on.",
            )
        self.skipped[BAD_RECORDS] += 1

    def too_long(self, number: int) -> BadInputError:
        return BadInputError(
            f"{self.place(number)}: a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters.",
            "Look there for an unclosed quote or a lost line break. Text that long belongs in a plain text file.",
        )


def field_of(record: Any, name: str, *, required: bool = True) -> Any:
    """Returns a field of a record. Failing an exact match, the name's case and surrounding spaces are ignored."""
    if not isinstance(record, dict):
        raise BadRecordError(f"expected an object with the field {name!r}, not {type(record).__name__}")
    if name in record:
        return record[name]
    for key, value in record.items():
        if key.strip().lower() == name.strip().lower():
            return value
    if required:
        raise BadRecordError(f"the field {name!r} is missing")
    return None


def text_of(value: Any) -> str:
    if not isinstance(value, str | None):
        raise BadRecordError(f"expected text, not {type(value).__name__} ({value!r:.40})")
    return value or ""


def has_surrogate(text: str) -> bool:
    """Undecodable bytes are read as lone surrogates, which would crash a tokenizer."""
    try:
        text.encode()  # many times faster than searching
    except UnicodeEncodeError:
        return True
    return False


def passages(pieces: Iterable[str], counter: SkipCounter, number: int = 0) -> Iterator[Passage]:
    """Cuts one document into passages. The cuts do not depend on the pieces in which its text arrives."""
    buffer = ""
    is_first = True
    for piece in pieces:
        buffer += piece
        start = 0
        while len(buffer) - start > PASSAGE_CHARACTERS:
            latest_cut = start + LONGEST_PASSAGE_CHARACTERS
            match = _SAFE_CUT.search(buffer, start + PASSAGE_CHARACTERS, latest_cut)
            if not match and len(buffer) <= latest_cut:
                break  # The next piece may bring a safe cut.
            cut = match.end() if match else latest_cut
            yield Passage(buffer[start:cut], ends_document=False, starts_document=is_first, number=number)
            start = cut
            is_first = False
        buffer = buffer[start:]
    if not is_first or (buffer and not buffer.isspace()):
        yield Passage(buffer, ends_document=True, starts_document=is_first, number=number)
    else:
        counter.skipped[EMPTY_TEXTS] += 1
