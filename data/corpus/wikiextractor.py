"""Reads the output of WikiExtractor, in which each article stands between a `<doc …>` line and a `</doc>` line.

As plain text, a file would be one document of many articles, with their tags. Here each article is a document.
"""

import re
from collections.abc import Iterator

from .documents import MAX_RECORD_CHARACTERS, NOT_UTF8, Passage, SkipCounter, has_surrogate, passages
from .streams import TextStream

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
                yield from passages([article], counter)
