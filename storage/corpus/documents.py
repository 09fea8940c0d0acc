"""What a reader yields: passages of text, conversations, or tokens made elsewhere."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.errors import BadInputError

MAX_RECORD_CHARACTERS = 64_000_000
"""One JSON record or table cell. War and Peace has 3 million. Plain text streams, and has no limit."""

PASSAGE_CHARACTERS = 1 << 15

# Tokenizers start a new word at a single space, so a cut there leaves the tokens as they were.
_LAST_SAFE_CUT = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\n", re.DOTALL)
SURROGATE = re.compile("[\ud800-\udfff]")


class Passage(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    ends_document: bool


class Turn(NamedTuple):
    role: str
    content: str


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]
    where: str


class BadRecordError(ValueError):
    """One record cannot be read, though those after it may be."""


@dataclass
class Tally:
    """Counts what a file's reader leaves out, and decides whether a bad record stops it."""

    url: str
    skip_bad_records: bool
    skipped: Counter[str] = field(default_factory=Counter)

    def bad_record(self, where: str, problem: object) -> None:
        if not self.skip_bad_records:
            raise BadInputError(
                f"{self.url}, {where}: {problem}.",
                "Correct it, or set `bad_records: skip` on this source to count such records and go on.",
            )
        self.skipped["bad records"] += 1

    def empty(self) -> None:
        self.skipped["empty texts"] += 1


def too_long(url: str, where: str) -> BadInputError:
    return BadInputError(
        f"{url}, {where}: a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters.",
        "Look there for an unclosed quote or a lost line break. Text that long belongs in a plain text file.",
    )


def passages(pieces: Iterable[str], tally: Tally) -> Iterator[Passage]:
    """One document's text, cut at places that don't depend on the pieces it arrived in."""
    rest, started = "", False
    for piece in pieces:
        rest += piece
        start = 0
        while len(rest) - start > PASSAGE_CHARACTERS:
            stop = start + PASSAGE_CHARACTERS
            match = _LAST_SAFE_CUT.match(rest, start, stop) or _LAST_LINE_END.match(rest, start, stop)
            cut = match.end() if match else stop
            yield Passage(rest[start:cut], ends_document=False)
            start, started = cut, True
        rest = rest[start:]
    if started or rest.strip():
        yield Passage(rest, ends_document=True)
    else:
        tally.empty()
