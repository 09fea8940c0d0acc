"""Reads plain text, and the output of WikiExtractor.

A text file is one document, or is split at a separator or at `<|endoftext|>`. It may be larger than memory, so it is
read in pieces. The catch is that a separator can lie across two pieces, so the end of each is held back until the next
has come. In WikiExtractor's files, each article between a `<doc …>` line and a `</doc>` line is a document.
"""

import itertools
import re
from collections.abc import Iterator

from .documents import MAX_RECORD_CHARACTERS, NOT_UTF8, Passage, SkipCounter, has_surrogate, passages
from .streams import TextStream

END_OF_TEXT = "<|endoftext|>"

_READ_CHARACTERS = 1 << 20
_CONTEXT_CHARACTERS = 2
"""The pattern below looks back this far before a marker."""
# A marker stands between documents at either end of a line, after the end of a sentence, or with no space around it.
# Elsewhere the text only mentions it, as a page about tokenizers does.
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
        numbered = _split_documents(pieces, separator, re.compile(f"\n?{re.escape(separator)}\n?"))
    elif splits_at_markers and stream.head:
        numbered = _split_documents(pieces, END_OF_TEXT, _BETWEEN_DOCUMENTS)
    else:
        yield from passages(pieces, counter)
        return
    for _, group in itertools.groupby(numbered, key=lambda pair: pair[0]):
        yield from passages((text for _, text in group), counter)


def mark_cut_documents(range_passages: Iterator[Passage], *, at_start: bool, at_end: bool) -> Iterator[Passage]:
    """Marks a range's first or last document as going on beyond it, since a file is cut in the middle of documents."""
    previous = next(range_passages, None)
    if previous is None:
        return
    previous = previous._replace(starts_document=not at_start)
    for passage in range_passages:
        yield previous
        previous = passage
    yield previous._replace(ends_document=not at_end)


def _valid_pieces(stream: TextStream, counter: SkipCounter) -> Iterator[str]:
    """Yields the text in pieces of whole lines. A line that is not valid UTF-8 is a bad record."""
    while True:
        first_line = stream.line
        piece = stream.read(_READ_CHARACTERS) + stream.readline(_READ_CHARACTERS)
        if not piece:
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


def _split_documents(pieces: Iterator[str], separator: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Yields stretches of text, each with its document's number. `pattern` matches the separator where it counts."""
    longest_match = len(separator) + 2  # with a line break on each side
    document = 0
    buffer = ""
    start = 0
    for piece in itertools.chain(pieces, [None]):  # None is the end of the file.
        buffer += piece or ""
        # A match near the end may go on in the next piece, so that part waits.
        settled = len(buffer) if piece is None else len(buffer) - longest_match
        if separator in buffer:  # This check is many times faster than a search that finds nothing.
            for match in pattern.finditer(buffer, start):
                if match.start() >= settled:
                    break
                yield document, buffer[start : match.start()]
                document += 1
                start = match.end()
        if start < settled:
            yield document, buffer[start:settled]
            start = settled
        dropped = max(0, start - _CONTEXT_CHARACTERS)
        buffer = buffer[dropped:]
        start -= dropped


OPENING_TAG = re.compile(r'\s*<doc id="[^"\n]*" [^\n]*?\btitle="[^\n]*?">')
_CLOSING_TAG = "</doc>"


def read_articles(stream: TextStream, counter: SkipCounter) -> Iterator[Passage]:
    lines: list[str] | None = None  # It is None between two articles.
    first_line = 0
    while True:
        number = stream.line
        line = stream.readline(MAX_RECORD_CHARACTERS)
        opening = OPENING_TAG.match(line.lstrip("\ufeff"))
        if lines is not None and (opening or not line):
            counter.bad_record(first_line, f"this article has no {_CLOSING_TAG}")
        if not line:
            return
        if opening:
            lines = [opening.string[opening.end() :]]
            first_line = number
        elif lines is None:
            if line.strip():
                counter.bad_record(number, "this line is outside any <doc> (`format: text` reads the file as it is)")
        elif line.strip() != _CLOSING_TAG:
            lines.append(line)
        else:
            article = "".join(lines).strip("\n")
            lines = None
            if has_surrogate(article):
                counter.bad_record(first_line, NOT_UTF8)
            else:
                yield from passages([article], counter, first_line)
