"""Plain text: a file is a document, or is split on a separator."""

import itertools
import re
from collections.abc import Iterator

from .documents import NOT_UTF8, Passage, SkipCounter, has_surrogate, passages
from .streams import TextStream

END_OF_TEXT = "<|endoftext|>"

_READ_CHARACTERS = 1 << 20
_CONTEXT_CHARACTERS = 2
# A marker stands between documents at either end of a line, after the end of a sentence, or with no space around it.
# Elsewhere the text only speaks of it.
_BETWEEN_DOCUMENTS = re.compile(
    r"""\n? {marker} (?:
        (?<! [^\n] {marker} ) | (?= \n | \Z ) | (?<= [.!?。] {marker} ) | (?<= [.!?。"”] [ ] {marker} )
        | (?<= [^\s`'(\[“] {marker} ) (?= [^\s`',.)\]”] ) (?! (?<= " {marker} ) " )
    ) \n?""".format(marker=re.escape(END_OF_TEXT)),
    re.VERBOSE,
)


def read_text(
    stream: TextStream, separator: str | None, counter: SkipCounter, *, splits_at_markers: bool
) -> Iterator[Passage]:
    """A separator takes the line break on each side with it."""
    pieces = _valid_pieces(stream, counter)
    if separator:
        numbered = _split(pieces, separator, re.compile(f"\n?{re.escape(separator)}\n?"))
    elif splits_at_markers and stream.head:
        numbered = _split(pieces, END_OF_TEXT, _BETWEEN_DOCUMENTS)
    else:
        yield from passages(pieces, counter)
        return
    for _, group in itertools.groupby(numbered, key=lambda pair: pair[0]):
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


def _split(pieces: Iterator[str], separator: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Text with the number of its document. `pattern` matches the separator where it counts."""
    longest = len(separator) + 2
    number, rest, start = 0, "", 0
    for piece in itertools.chain(pieces, [None]):
        rest += piece or ""
        # A match near the end may go on in the next piece, so that part waits.
        settled = len(rest) if piece is None else len(rest) - longest
        matches = pattern.finditer(rest, start) if separator in rest else ()  # many times faster where it is not
        for match in matches:
            if match.start() >= settled:
                break
            yield number, rest[start : match.start()]
            number, start = number + 1, match.end()
        if start < settled:
            yield number, rest[start:settled]
            start = settled
        dropped = max(0, start - _CONTEXT_CHARACTERS)  # The pattern looks back this far.
        rest, start = rest[dropped:], start - dropped
