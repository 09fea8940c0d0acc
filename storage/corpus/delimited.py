"""CSV and TSV, read a row at a time."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...core.config import Reading
from ...core.errors import BadInputError
from .documents import MAX_RECORD_CHARACTERS, SkipCounter
from .fields import Layout, find_layout, no_text_field
from .streams import TextStream

_SEARCHED_ROWS = 20
_QUOTES = "If its quotation marks are ordinary text, set `quoted: false` on this source."


class _Table(NamedTuple):
    delimiter: str
    first_line: int
    """The data starts on this line."""
    names: list[str]
    layout: Layout
    spaced: bool = False
    """A space follows each delimiter, as in `id, text`."""


def read_csv(stream: TextStream, reading: Reading, counter: SkipCounter) -> Iterator[tuple[Layout, int, Any]]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)  # the default stops at 131,072 characters
    table = (_without_header if reading.text_column else _find_header)(stream.head, reading, counter.url)
    above = [stream.readline(MAX_RECORD_CHARACTERS) for _ in range(table.first_line - 1)]
    if titles := sum(bool(line.strip()) for line in above[:-1]):
        counter.skipped["lines above a header"] += titles
    rows = _rows(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), ""), table.delimiter, reading, table)
    names = table.names
    width = max(index for index, name in enumerate(names) if name) + 1
    while True:
        number = stream.line
        try:
            row = next(rows, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise counter.too_long(number) from None
            problem = "a quote is not closed, or not doubled inside its cell"
            # Skipping could lose any number of good rows that the open quote has swallowed.
            if not counter.skip_bad_records or stream.line > number + 1:
                raise BadInputError(f"{counter.place(number)}: {problem}.", f"Correct it. {_QUOTES}") from None
            counter.bad_record(number, problem)
            continue
        if row is None:
            return
        if [cell.strip().lstrip("\ufeff") for cell in row] == names:
            counter.skipped["repeated headers"] += 1
        elif any(cell.strip() for cell in row[len(names) :]) or ("".join(row).strip() and len(row) < width):
            counter.bad_record(number, f"the row has {len(row)} cells, and the table {width} columns")
        elif row:
            yield table.layout, number, dict(itertools.zip_longest(names, row[: len(names)]))


def _rows(lines: Iterable[str], delimiter: str, reading: Reading, table: _Table | None = None) -> Iterator[list[str]]:
    """Lenient until the table is known."""
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoted else csv.QUOTE_NONE
    spaced = table.spaced if table else True
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=bool(table), skipinitialspace=spaced)


def _delimiters(reading: Reading) -> str:
    return "\t,;|" if reading.format == "tsv" else ",;\t|"


def _find_header(head: str, reading: Reading, url: str) -> _Table:
    """The delimiter and header are those that name a text column. Titles may stand above the header."""
    lines = head.split("\n")[:_SEARCHED_ROWS]
    for index, line in enumerate(lines):
        for delimiter in sorted(_delimiters(reading), key=lambda mark: mark not in line):
            names = [name.strip() for name in next(_rows([line], delimiter, reading), [])]
            if not (layout := find_layout(names, reading.text_field)):
                continue
            # Below a row as full as itself, this is data that happens to spell a usual name.
            above = [sum(map(bool, row)) for row in _rows(lines[:index], delimiter, reading)]
            if reading.text_field or max(above, default=0) < sum(map(bool, names)) or layout.fields == ("text",):
                if sum(name.lower() == layout.fields[0].lower() for name in names) > 1:
                    raise BadInputError(f"{url} has several columns named {layout.fields[0]!r}.", "Rename all but one.")
                # A space on both sides of a name only pads that name.
                spaced = line.count(f"{delimiter} ") >= max(1, len(names) - 1) and not line.endswith(" ")
                return _Table(delimiter, index + 2, names, layout._replace(among=tuple(filter(None, names))), spaced)
    names = re.split(f"[{_delimiters(reading)}]", next((line for line in lines if line.strip()), ""))
    raise no_text_field(
        url,
        dict.fromkeys((name.strip('" ') for name in names), ""),
        reading.text_field,
        " If it has no header, set `text_column`, counted from 1.",
    )


def _without_header(head: str, reading: Reading, url: str) -> _Table:
    """The delimiter is the first that gives the opening rows one width. Failing that, the format's own."""

    def widths(delimiter: str) -> list[int]:
        rows = list(itertools.islice(filter(None, _rows(io.StringIO(head), delimiter, reading)), _SEARCHED_ROWS))
        return [len(row) for row in rows[:-1] or rows] or [1]  # the head may end inside the last

    marks = _delimiters(reading)
    delimiter = next((mark for mark in marks if min(widths(mark)) == max(widths(mark)) > 1), marks[0])
    names = [f"column {number}" for number in range(1, widths(delimiter)[0] + 1)]
    if (wanted := f"column {reading.text_column}") not in names:
        raise BadInputError(f"{url} has {len(names)} columns, so no {wanted}.", "Correct `text_column`.")
    return _Table(delimiter, 1, names, Layout("named", (wanted,), tuple(names)))
