"""CSV, TSV, Parquet and Arrow, read a row at a time."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ...core.errors import BadInputError, missing_extra
from .documents import MAX_RECORD_CHARACTERS, Tally, too_long
from .fields import Layout, find_layout, no_text_field
from .streams import TextStream, open_bytes

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 10
_ARROW_BATCH_ROWS = 256


def read_csv(
    stream: TextStream, head: str, text_field: str | None, tally: Tally, *, tabs: bool
) -> tuple[Layout, Iterator[tuple[str, Any]]]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)  # the default stops at 131,072 characters
    delimiter, titles, header, layout = _find_header(head, text_field, tally.url, tabs=tabs)
    lines = iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), "")
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    for _ in range(titles + 1):
        stream.readline(MAX_RECORD_CHARACTERS)
    if titles:
        tally.skipped["lines above a header"] += titles
    width = max(index for index, name in enumerate(header) if name) + 1

    def records() -> Iterator[tuple[str, Any]]:
        while True:
            where = f"line {stream.line}"
            try:
                row = next(rows, None)
            except csv.Error as error:
                if "limit" in str(error):
                    raise too_long(tally.url, where) from None
                tally.bad_record(where, f"a quote is not closed, or not doubled inside its cell ({error})")
                continue
            if row is None:
                return
            if [cell.strip().lstrip("\ufeff") for cell in row] == header:
                tally.skipped["repeated headers"] += 1
            elif any(cell.strip() for cell in row[len(header) :]) or (any(row) and len(row) < width):
                tally.bad_record(where, f"the row has {len(row)} cells, and the header {width}")
            elif row:
                yield where, dict(itertools.zip_longest(header, row[: len(header)]))

    return layout, records()


def _find_header(head: str, text_field: str | None, url: str, *, tabs: bool) -> tuple[str, int, list[str], Layout]:
    """The delimiter and header are those that name a text column. Titles may stand above the header."""
    lines = head.split("\n")[:_HEADER_SEARCH_ROWS]
    preferred = "\t" + _DELIMITERS if tabs else _DELIMITERS
    for titles, line in enumerate(lines):
        for delimiter in sorted(preferred, key=lambda mark: mark not in line):
            header = [name.strip() for name in next(csv.reader(io.StringIO(line), delimiter=delimiter), [])]
            if layout := find_layout(header, text_field):
                return delimiter, titles, header, layout
    names = re.split(f"[{_DELIMITERS}]", next((line for line in lines if line.strip()), ""))
    raise no_text_field(url, names, text_field)


def read_arrow(url: str, text_field: str | None, *, parquet: bool) -> Iterator[tuple[Layout, str, Any]]:
    try:
        import pyarrow
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("arrow", f"Reading {url}") from None

    def layout_of(schema: Any) -> Layout:
        texts = [field.name for field in schema if "string" in str(field.type).partition("<")[0]]
        if not (layout := find_layout(schema.names, text_field, texts)):
            raise no_text_field(url, schema.names, text_field)
        return layout

    number = 0
    with open_bytes(url) as file:
        try:
            if parquet:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                layout = layout_of(table.schema_arrow)
                batches = table.iter_batches(_ARROW_BATCH_ROWS, columns=list(layout.fields), use_threads=False)
            else:
                # The file layout is the stream layout behind eight bytes of magic.
                file.seek(8 if file.read(6) == b"ARROW1" else 0)
                batches = pyarrow.ipc.open_stream(file)
                layout = layout_of(batches.schema)
            for batch in batches:
                for start in range(0, len(batch), _ARROW_BATCH_ROWS):
                    for record in batch.slice(start, _ARROW_BATCH_ROWS).select(list(layout.fields)).to_pylist():
                        number += 1
                        yield layout, f"row {number}", record
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise BadInputError(
                f"{url} is truncated or damaged after row {number}: {error}",
                "Download or copy it again. The files that were already tokenized are kept.",
            ) from None
