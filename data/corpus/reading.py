"""Reads the documents of a file, whatever its format.

`read_file` chooses the reader. Text, notebooks and files of tokens yield their documents directly. JSON, CSV, Parquet
and Arrow yield records, in which `documents_in` finds the text once they have passed the source's `where`. The
contributing page lists what a new format needs.

The functions further down only peek at the start of a file, so that a source can be checked before it is tokenized.
"""

import itertools
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ...core.config import Reading
from ...core.errors import BadInputError
from .conversations import without_nulls_in_tools
from .csv_files import read_csv
from .documents import (
    EMPTY_TEXTS,
    EXAMPLE_CHARACTERS,
    FILTERED,
    BadRecordError,
    Conversation,
    MarkedPassage,
    Passage,
    SkipCounter,
)
from .fields import Layout, documents_in, find_layout, no_text_field_error, values_at
from .files import Blob, CorpusFile, Files
from .filters import RecordFilter, describe_values, one_item_at_a_time, shared_path
from .formats import RECORD_FORMATS, TABLE_FORMATS
from .json_files import read_json, read_notebook
from .ranges import WHOLE, FileRange, range_to_read
from .rules import Rules
from .streams import TextStream, lines_before, open_text
from .table_files import Row, column_names, first_rows, read_arrow, read_parquet
from .text_files import mark_cut_documents, read_articles, read_text
from .token_files import PretokenizedIds, read_token_file

_MAX_TITLE_LINES = 20
"""As many lines as the CSV reader searches for a header."""
_SEARCHED_FOR_A_LAYOUT = 1000
"""Records that `where` leaves out may have other fields. So one that passes is looked for among this many."""
_WHOLE_FILE_READERS = {"notebook": read_notebook, "wikiextractor": read_articles}

Item = Passage | Conversation | PretokenizedIds


def skip_counter_for(file: CorpusFile, file_range: FileRange = WHOLE) -> SkipCounter:
    url = file.blob.url
    file_range = range_to_read(file, file_range)
    if file.reading.format in TABLE_FORMATS:
        return SkipCounter(url, file.skips_bad_records, "row")

    def count_lines_before() -> int:
        return lines_before(file.blob, file_range.start) if file_range.start else 0

    return SkipCounter(url, file.skips_bad_records, "line", count_lines_before)


def read_file(file: CorpusFile, counter: SkipCounter, file_range: FileRange = WHOLE) -> Iterator[Item]:
    items = _read_items(file, counter, range_to_read(file, file_range))
    if file.reading.special_tokens:
        return (MarkedPassage(*item) if isinstance(item, Passage) else item for item in items)
    return items


def _read_items(file: CorpusFile, counter: SkipCounter, file_range: FileRange) -> Iterator[Item]:
    require_fields(file)
    if file.holds_tokens:
        yield from read_token_file(file, *file_range)
    elif file.reading.format == "text":
        with open_text(file.blob, file.reading.encoding, *file_range) as stream:
            text = read_text(stream, file.reading.separator, counter, splits_at_markers=file.splits_at_markers)
            if not file.excerpt:
                text = mark_cut_documents(text, at_start=file_range.start > 0, at_end=file_range.stop is not None)
            yield from text
    elif file.reading.format in _WHOLE_FILE_READERS:
        with open_text(file.blob, file.reading.encoding) as stream:
            yield from _WHOLE_FILE_READERS[file.reading.format](stream, counter)
    else:
        is_table = file.reading.format in TABLE_FORMATS
        drops_null_parameters = is_table and file.holds_conversations and file.rules >= Rules.V3
        rows: Iterator[Row] = records_of(file, counter, file_range)
        if file.reading.where:
            rows = _passing(rows, RecordFilter(file.reading.where), counter)
        for layout, number, record in rows:
            if drops_null_parameters:
                record = without_nulls_in_tools(record)
            yield from documents_in(record, layout, number, counter)


def require_fields(file: CorpusFile) -> None:
    if file.reading.where and file.reading.format not in RECORD_FORMATS:
        raise BadInputError(
            f"`where` needs records with fields, and {file.blob.url} is read as {file.reading.format}, which has none.",
            "Remove `where` from this source, or name only JSON, CSV, Parquet or Arrow files with a glob in `path`.",
        )


def records_of(file: CorpusFile, counter: SkipCounter, file_range: FileRange = WHOLE) -> Generator[Row]:
    """Yields the records as `where` sees them. If it is about the items of a nested list, each item is one."""
    where = file.reading.where
    for row in _read_rows(file, counter, range_to_read(file, file_range)):
        layout, number, record = row
        path = shared_path(layout.path, where) if where and layout.path else ()
        if path and _has_text(record, layout):
            items = (item for item in one_item_at_a_time(record, path) if _has_text(item, layout))
            yield from ((layout, number, item) for item in items)
        else:
            yield row


def _has_text(record: Any, layout: Layout) -> bool:
    try:
        return bool(values_at(record, layout.path))
    except BadRecordError:
        return False


def _passing(rows: Iterator[Row], record_filter: RecordFilter, counter: SkipCounter) -> Iterator[Row]:
    for row in rows:
        _, number, record = row
        try:
            field = record_filter.failed_field(record)
        except BadRecordError as error:
            counter.bad_record(number, error)
            continue
        if field is None:
            yield row
            continue
        counter.skipped[FILTERED] += 1
        if not counter.filtered_example:
            example = f"({field}: {describe_values(record, field)}) {_start_of(row)}".rstrip()
            counter.filtered_example = example.encode(errors="replace").decode()


def _start_of(row: Row) -> str:
    layout, number, record = row
    document = next(documents_in(record, layout, number, SkipCounter("", skip_bad_records=True)), None)
    if isinstance(document, Conversation):
        return next((turn.content for turn in document.turns if turn.role != "system"), "")[:EXAMPLE_CHARACTERS]
    return document.text[:EXAMPLE_CHARACTERS] if document else ""


def _read_rows(file: CorpusFile, counter: SkipCounter, file_range: FileRange) -> Generator[Row]:
    blob = file.blob
    reading = file.reading
    if reading.format == "parquet":
        yield from read_parquet(blob, reading, *file_range)
    elif reading.format == "arrow":
        yield from read_arrow(blob, reading)
    else:
        with open_text(blob, reading.encoding, *file_range) as stream:
            if not stream.head:
                counter.skipped[EMPTY_TEXTS] += 1
            elif reading.format in ("csv", "tsv"):
                yield from read_csv(stream, reading, counter)
            else:
                layout = _opening_layout(file) if file_range.start or reading.where else None
                yield from _json_rows(stream, layout, reading, counter)
                counter.lines = stream.line - 1


def whole_records(file: CorpusFile) -> Generator[tuple[Layout | None, Any]]:
    """Yields the first records with all their fields. Unlike the reader, it goes on where the layout is unclear."""
    blob = file.blob
    reading = file.reading
    counter = SkipCounter(blob.url, skip_bad_records=True)
    if reading.format in TABLE_FORMATS:
        yield from first_rows(blob, reading.format, reading.text_field)
    elif reading.format in ("csv", "tsv"):
        for table_layout, _, record in _read_rows(file, counter, WHOLE):
            yield table_layout, record
    else:
        with open_text(blob, reading.encoding) as stream:
            layout = None
            for record in _opening_records(stream, reading, counter):
                if isinstance(record, dict):
                    layout = layout or _layout_of_record(record, reading.text_field)
                yield layout, record


def _opening_records(stream: TextStream, reading: Reading, counter: SkipCounter) -> Iterator[Any]:
    """Yields the records of a JSON file. With `where`, these are only the ones near its start that pass."""
    records = (record for _, record in read_json(stream, counter))
    if not reading.where:
        return records
    return filter(RecordFilter(reading.where).may_pass, itertools.islice(records, _SEARCHED_FOR_A_LAYOUT))


def _unfiltered(reading: Reading) -> Reading:
    return reading.model_copy(update={"where": None})


def field_names(blob: Blob, reading: Reading) -> list[str]:
    """Returns the fields of the first record. For CSV, where titles may come first, it is every cell near the top.

    What cannot be read is left for the reader to report.
    """
    with suppress(BadInputError):
        if reading.format in TABLE_FORMATS:
            return column_names(blob, reading.format)
        if reading.format in ("json", "jsonl", "csv", "tsv"):
            with open_text(blob, reading.encoding) as stream:
                if reading.format in ("csv", "tsv"):
                    lines = stream.head.splitlines()[:_MAX_TITLE_LINES]
                    return [cell.strip('" ') for line in lines for cell in re.split("[,;|\t]", line)]
                first = next(_opening_records(stream, reading, SkipCounter(blob.url, skip_bad_records=True)), None)
            if first is None and reading.where:
                return field_names(blob, _unfiltered(reading))
            return list(first) if isinstance(first, dict) else []
    return []


def starts_with_conversation(file: CorpusFile) -> bool:
    """Says whether the file's first document is a conversation. An error is left for the reader to report."""
    counter = SkipCounter(file.blob.url, skip_bad_records=True)
    if file.reading.format in TABLE_FORMATS:  # All rows have one shape, and the first that passes may be far down.
        file = replace(file, reading=_unfiltered(file.reading))
    try:
        first = next(read_file(file, counter), None)
    except BadInputError:
        return False
    return isinstance(first, Conversation)


def layout_of(file: CorpusFile) -> Layout | None:
    """Returns the layout of the file's first record. Plain text and tokens have none."""
    if file.reading.format not in RECORD_FORMATS:
        return None
    with closing(_read_rows(file, skip_counter_for(file), WHOLE)) as rows:
        for layout, _, _ in rows:
            return layout
    return None


def _opening_layout(file: CorpusFile) -> Layout | None:
    """Finds the layout of the file's first records, so that a later range is read as it would be in one go."""
    with open_text(file.blob, file.reading.encoding) as stream:
        for record in _opening_records(stream, file.reading, skip_counter_for(file)):
            if not isinstance(record, dict):
                return None
            layout = _layout_of_record(record, file.reading.text_field)
            if layout:
                return layout
    return _opening_layout(replace(file, reading=_unfiltered(file.reading))) if file.reading.where else None


def _layout_of_record(record: dict[str, Any], text_field: str | None) -> Layout | None:
    strings = [name for name, value in record.items() if isinstance(value, str | None)]
    return find_layout(list(record), text_field, strings)


def _json_rows(stream: TextStream, layout: Layout | None, reading: Reading, counter: SkipCounter) -> Iterator[Row]:
    """The first object settles the layout, unless it is a bad record that may be skipped, or is filtered out."""
    text_field = reading.text_field
    record_filter = RecordFilter(reading.where or {})
    failure = None
    for number, record in read_json(stream, counter):
        if layout is None and isinstance(record, dict):
            layout = _layout_of_record(record, text_field)
            if layout is None and record_filter.may_pass(record):
                failure = failure or no_text_field_error(counter.place(number), record, text_field)
                if not counter.skip_bad_records:
                    raise failure
        yield layout or Layout("named", (text_field or "text",)), number, record
    if failure and layout is None:
        raise failure


def require_documents(part: Files, name: str) -> None:
    """Reads as far as the first document, so that an empty or unreadable source is refused at once."""
    if not any(next(read_file(file, skip_counter_for(file)), None) for file in part):
        raise BadInputError(f"{name} holds no text: every document is empty.", "Point it at files with text in them.")
