"""Plain text: a file is a document, or is split on a separator."""

import itertools
import re
from collections.abc import Iterator

from .documents import NOT_UTF8, Passage, SkipCounter, has_surrogate, passages
from .streams import TextStream

_READ_CHARACTERS = 1 << 20


def read_text(stream: TextStream, separator: str | None, counter: SkipCounter) -> Iterator[Passage]:
    pieces = _valid_pieces(stream, counter)
    if separator is None:
        yield from passages(pieces, counter)
        return
    for _, group in itertools.groupby(_split(pieces, separator), key=lambda numbered: numbered[0]):
        yield from passages((text for _, text in group), counter)


def with_open_ends(file_range: Iterator[Passage], *, at_start: bool, at_end: bool) -> Iterator[Passage]:
    """A file is cut into ranges in the middle of a document."""
    if held := next(file_range, None):
        held = held._replace(starts_document=not at_start)
        for passage in file_range:
            yield held
            held = passage
        yield held._replace(ends_document=not at_end)


def _valid_pieces(stream: TextStream, counter: SkipCounter) -> Iterator[str]:
    """In plain text, the record that can be bad is a line."""
    while True:
        first_line = stream.line
        if not (piece := stream.read(_READ_CHARACTERS) + stream.readline(_READ_CHARACTERS)):
            return
        if has_surrogate(piece):
            kept = []
            for number, line in enumerate(re.split("(?<=\n)", piece), first_line):
                if has_surrogate(line):
                    counter.bad_record(number, NOT_UTF8)
                else:
                    kept.append(line)
            piece = "".join(kept)
        yield piece


def _split(pieces: Iterator[str], separator: str) -> Iterator[tuple[int, str]]:
    """Text with the number of its document. A separator takes the line break on each side with it."""
    pattern = re.compile(f"\n?{re.escape(separator)}\n?")
    longest = len(separator) + 2
    number, rest = 0, ""
    for piece in itertools.chain(pieces, [None]):
        rest += piece or ""
        # A match near the end may go on in the next piece, so that part waits.
        settled = len(rest) if piece is None else max(0, len(rest) - longest)
        start = 0
        for match in pattern.finditer(rest):
            if match.start() >= settled:
                break
            yield number, rest[start : match.start()]
            number, start = number + 1, match.end()
        if start < settled:
            yield number, rest[start:settled]
        rest = rest[max(start, settled) :]
