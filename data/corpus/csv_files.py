"""Reads CSV and TSV, a row at a time.

Real files differ in their delimiter, and may have titles above the header or no header at all. So the reader first
looks near the top for a line and a delimiter that name a text column, and then parses the rest strictly. The catch is
a quote that is never closed: it swallows the rows after it, so such a row cannot be skipped as one bad record.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...core.config import Reading
from ...core.errors import BadInputError
from .documents import MAX_RECORD_CHARACTERS, SkipCounter
from .fields import Layout, find_layout, no_text_field_error
from .streams import TextStream

_HEADER_SEARCH_ROWS = 20
"""The header is looked for in this many lines. A report has only a few lines of titles."""
_QUOTES_REMEDY = "If its quotation marks are ordinary text, set `quoted: false` on this source."


class _Table(NamedTuple):
    """How one file is laid out."""

    delimiter: str
    first_line: int
    """The data starts on this line, counted from 1."""
    names: list[str]
    layout: Layout
    spaced: bool = False
    """A space follows each delimiter, as in `id, text`."""


def read_csv(stream: TextStream, reading: Reading, counter: SkipCounter) -> Iterator[tuple[Layout, int, Any]]:
    """Yields each row as a dict, with the table's layout and the number of the row's first line."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)  # The default stops at 131,072 characters.
    if reading.text_column:
        table = _numbered_columns(stream.head, reading, counter.url)
    else:
        table = _find_header(stream.head, reading, counter.url)
    titles_and_header = [stream.readline(MAX_RECORD_CHARACTERS) for _ in range(table.first_line - 1)]
    titles = [line for line in titles_and_header[:-1] if line.strip()]
    if titles:
        counter.skipped["lines above a header"] += len(titles)

    lines = iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), "")
    rows = _csv_reader(lines, table.delimiter, reading, table)
    names = table.names
    width = max(index for index, name in enumerate(names) if name) + 1  # Unnamed columns at the end may be missing.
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
                raise BadInputError(f"{counter.place(number)}: {problem}.", f"Correct it. {_QUOTES_REMEDY}") from None
            counter.bad_record(number, problem)
            continue
        if row is None:
            return
        if [cell.strip().lstrip("\ufeff") for cell in row] == names:
            counter.skipped["repeated headers"] += 1
            continue
        has_extra_cells = any(cell.strip() for cell in row[len(names) :])
        lacks_cells = len(row) < width and "".join(row).strip()
        if has_extra_cells or lacks_cells:
            counter.bad_record(number, f"the row has {len(row)} cells, and the table {width} columns")
        elif row:
            yield table.layout, number, dict(itertools.zip_longest(names, row[: len(names)]))


def _csv_reader(
    lines: Iterable[str], delimiter: str, reading: Reading, table: _Table | None = None
) -> Iterator[list[str]]:
    """Without a `table` the reader is lenient, since the layout is still being searched for."""
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoted else csv.QUOTE_NONE
    spaced = table.spaced if table else True
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=bool(table), skipinitialspace=spaced)


def _delimiters(reading: Reading) -> str:
    """Returns the delimiters to try, the likeliest first."""
    return "\t,;|" if reading.format == "tsv" else ",;\t|"


def _find_header(head: str, reading: Reading, url: str) -> _Table:
    """Finds the first line, and a delimiter, that name a text column. Titles may stand above that line."""
    lines = head.split("\n")[:_HEADER_SEARCH_ROWS]
    for index, line in enumerate(lines):
        # The delimiters that occur in the line are tried first.
        for delimiter in sorted(_delimiters(reading), key=lambda mark: mark not in line):
            cells = next(_csv_reader([line], delimiter, reading), [])
            names = [cell.strip() for cell in cells]
            layout = find_layout(names, reading.text_field)
            if not layout:
                continue
            # Below a row as full as itself, this is data that happens to spell a usual name.
            rows_above = _csv_reader(lines[:index], delimiter, reading)
            looks_like_data = max(map(_filled_cells, rows_above), default=0) >= _filled_cells(names)
            if looks_like_data and not reading.text_field and layout.fields != ("text",):
                continue
            if [name.lower() for name in names].count(layout.fields[0].lower()) > 1:
                raise BadInputError(f"{url} has several columns named {layout.fields[0]!r}.", "Rename all but one.")
            # A space on both sides of a name only pads that name.
            spaced = line.count(f"{delimiter} ") >= max(1, len(names) - 1) and not line.endswith(" ")
            layout = layout._replace(among=tuple(name for name in names if name))
            return _Table(delimiter, first_line=index + 2, names=names, layout=layout, spaced=spaced)

    first_line = next((line for line in lines if line.strip()), "")
    names = [name.strip('" ') for name in re.split(f"[{_delimiters(reading)}]", first_line)]
    remedy = " If it has no header, set `text_column`, counted from 1."
    raise no_text_field_error(url, dict.fromkeys(names, ""), reading.text_field, remedy)


def _filled_cells(row: list[str]) -> int:
    return sum(1 for cell in row if cell)


def _numbered_columns(head: str, reading: Reading, url: str) -> _Table:
    """Lays out a file that has no header, for a source that gives `text_column`."""
    delimiter = _guess_delimiter(head, reading)
    width = _row_widths(head, delimiter, reading)[0]
    names = [f"column {number}" for number in range(1, width + 1)]
    wanted = f"column {reading.text_column}"
    if wanted not in names:
        raise BadInputError(f"{url} has {len(names)} columns, so no {wanted}.", "Correct `text_column`.")
    return _Table(delimiter, first_line=1, names=names, layout=Layout("named", (wanted,), among=tuple(names)))


def _guess_delimiter(head: str, reading: Reading) -> str:
    """Returns the first that cuts all of the opening rows into the same columns. Failing that, the format's own."""
    delimiters = _delimiters(reading)
    for delimiter in delimiters:
        widths = _row_widths(head, delimiter, reading)
        if min(widths) == max(widths) > 1:
            return delimiter
    return delimiters[0]


def _row_widths(head: str, delimiter: str, reading: Reading) -> list[int]:
    rows = (row for row in _csv_reader(io.StringIO(head), delimiter, reading) if row)
    widths = [len(row) for row in itertools.islice(rows, _HEADER_SEARCH_ROWS)]
    if len(widths) > 1:
        widths.pop()  # The head may end inside the last row.
    return widths or [1]
