"""Reads Parquet and Arrow, a row at a time.

A table may have columns that are far larger than its text, such as pictures. So only the columns of its layout and of
the source's `where` are turned into Python objects, and in small batches. Parquet fetches no others. pyarrow is an
extra, and is imported when the first table is opened.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...core.config import Reading
from ...core.errors import BadInputError, missing_extra
from .fields import Layout, find_layout, no_text_field_error
from .files import Blob
from .filters import spelling_among
from .remote import REMOTE_BLOCK_BYTES
from .streams import open_bytes

# A batch has at most this many rows and about this many bytes, so that a table of whole books fits in memory.
_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
_PARQUET_BUFFER_BYTES = 1 << 20

# A sample of a table is taken before anything is tokenized, so it fetches little.
_SAMPLE_ROWS = 64
_SAMPLE_BLOCK_BYTES = 1 << 20
_SAMPLE_BUFFER_BYTES = 1 << 16

Row = tuple[Layout, int, Any]
"""The file's layout, the number of a row or line, and its record."""


def _pyarrow(blob: Blob) -> Any:
    try:
        import pyarrow
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("arrow", f"Reading {blob.url}") from None
    return pyarrow


@contextmanager
def _open_table(blob: Blob, block_bytes: int = REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    pyarrow = _pyarrow(blob)
    with open_bytes(blob, block_bytes) as file:
        try:
            yield file
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # The disk or the network has failed, and the content may be fine.
                raise
            notes = "".join(getattr(error, "__notes__", ()))  # The reader notes there how far it came.
            raise BadInputError(
                f"{blob.url} is truncated or damaged{notes}: {error}",
                "Download or copy it again. The files that were already tokenized are kept.",
            ) from None


def parquet_group_sizes(blob: Blob) -> list[int]:
    """Returns the bytes of each row group before compression."""
    with _open_table(blob) as file:
        metadata = _pyarrow(blob).parquet.read_metadata(file)
        return [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]


def parquet_extents(blob: Blob) -> tuple[list[range], int]:
    """Returns the offsets of the bytes that each row group is stored in, and the size of the footer."""
    with _open_table(blob) as file:
        metadata = _pyarrow(blob).parquet.read_metadata(file)
    extents = []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = [group.column(number) for number in range(group.num_columns)]
        starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
        stops = [start + column.total_compressed_size for start, column in zip(starts, columns, strict=True)]
        extents.append(range(min(starts), max(stops)) if group.num_rows else range(0))
    return extents, metadata.serialized_size


def column_names(blob: Blob, format: str) -> list[str]:
    return list(_schema_of(blob, format).names)


def scalar_columns(blob: Blob, format: str) -> list[str]:
    """Lists the columns that hold a string, a number or a switch. Those inside a struct get dotted names."""

    def scalars(columns: Any, prefix: str) -> Iterator[str]:
        for column in columns:
            kind = str(column.type)
            if kind.startswith("struct<"):
                yield from scalars(column.type, f"{prefix}{column.name}.")
            elif "binary" not in kind and ("<" not in kind or kind.startswith("dictionary<")):
                yield prefix + column.name

    return list(scalars(_schema_of(blob, format), ""))


def has_column(blob: Blob, format: str, field: str) -> bool:
    """Says whether a column could hold this field, which may be nested."""
    return bool(_path_to(_schema_of(blob, format), field))


def _schema_of(blob: Blob, format: str) -> Any:
    with _open_table(blob) as file:
        return _pyarrow(blob).parquet.read_schema(file) if format == "parquet" else _arrow_reader(blob, file).schema


def _path_to(columns: Any, field: str) -> tuple[str, ...]:
    """Follows a dotted name down through a schema's structs, as far as they go. It is empty if there is no column."""
    types = {column.name: column.type for column in columns}
    if name := spelling_among(types, field):
        return (name,)
    first, _, rest = field.partition(".")
    name = spelling_among(types, first)
    if not name:
        return ()
    inner = _path_to(types[name], rest) if str(types[name]).startswith("struct<") else ()
    return (name, *inner)


def _needed_columns(schema: Any, layout: Layout, reading: Reading) -> list[tuple[str, ...]]:
    paths = [_path_to(schema, field) for field in reading.where or ()]
    return [(name,) for name in layout.fields] + [path for path in paths if path and path[0] not in layout.fields]


def read_parquet(blob: Blob, reading: Reading, start: int, stop: int | None) -> Iterator[Row]:
    """Reads the row groups from `start` to `stop`."""
    with _open_table(blob) as file:
        table = _pyarrow(blob).parquet.ParquetFile(
            file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        layout = _table_layout(blob, table.schema_arrow, reading.text_field)
        columns = _needed_columns(table.schema_arrow, layout, reading)
        dotted_names = [".".join(path) for path in columns]

        def batches() -> Iterator[Any]:
            for number in range(table.num_row_groups)[start:stop]:
                group = table.metadata.row_group(number)
                rows_that_fit = 1 + _BATCH_BYTES * group.num_rows // (1 + group.total_byte_size)
                batch_rows = min(_BATCH_ROWS, rows_that_fit)
                yield from table.iter_batches(batch_rows, [number], dotted_names, use_threads=False)

        rows_before = sum(table.metadata.row_group(group).num_rows for group in range(start))
        yield from _rows_of_batches(batches(), layout, columns, rows_before)


def read_arrow(blob: Blob, reading: Reading) -> Iterator[Row]:
    """Reads Arrow's file format, or the stream format that the `datasets` library saves."""
    with _open_table(blob) as file:
        table = _arrow_reader(blob, file)
        layout = _table_layout(blob, table.schema, reading.text_field)
        columns = _needed_columns(table.schema, layout, reading)
        yield from _rows_of_batches(_batches_of(table), layout, columns, rows_before=0)


def _arrow_reader(blob: Blob, file: IO[bytes]) -> Any:
    ipc = _pyarrow(blob).ipc
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    return ipc.open_file(file) if has_footer else ipc.open_stream(file)


def first_rows(blob: Blob, format: str, text_field: str | None) -> Iterator[tuple[Layout | None, Any]]:
    """Yields a few rows with every column that may hold text."""
    with _open_table(blob, _SAMPLE_BLOCK_BYTES) as file:
        if format == "parquet":
            table = _pyarrow(blob).parquet.ParquetFile(file, buffer_size=_SAMPLE_BUFFER_BYTES, pre_buffer=False)
            schema = table.schema_arrow
            batches = table.iter_batches(_SAMPLE_ROWS, columns=_columns_with_text(schema), use_threads=False)
        else:
            table = _arrow_reader(blob, file)
            schema = table.schema
            batches = _batches_of(table)
        layout = find_layout(schema.names, text_field, _string_columns(schema))
        columns = _columns_with_text(schema)
        rows = (row for batch in batches for row in batch.slice(0, _SAMPLE_ROWS).select(columns).to_pylist())
        yield from ((layout, row) for row in itertools.islice(rows, _SAMPLE_ROWS))


def _columns_with_text(schema: Any) -> list[str]:
    """Lists those with strings at any depth. A picture has a path beside its bytes, and is too large to read for it."""
    return [field.name for field in schema if "string" in str(field.type) and "binary" not in str(field.type)]


def _string_columns(schema: Any) -> list[str]:
    """Lists those that are strings themselves, unlike a `list<string>`."""
    return [field.name for field in schema if "string" in str(field.type).partition("<")[0]]


def _batches_of(arrow: Any) -> Iterator[Any]:
    has_footer = hasattr(arrow, "get_batch")
    return map(arrow.get_batch, range(arrow.num_record_batches)) if has_footer else iter(arrow)


def _table_layout(blob: Blob, schema: Any, text_field: str | None) -> Layout:
    texts = _string_columns(schema)
    layout = find_layout(schema.names, text_field, texts)
    if not layout or layout.fields[0] not in schema.names:
        raise no_text_field_error(blob.url, dict.fromkeys(schema.names) | dict.fromkeys(texts, ""), text_field)
    return layout


def _rows_of_batches(
    batches: Iterator[Any], layout: Layout, columns: list[tuple[str, ...]], rows_before: int
) -> Iterator[Row]:
    names = list(dict.fromkeys(path[0] for path in columns))
    number = rows_before
    try:
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                for record in _in_microseconds(batch.slice(start, _BATCH_ROWS).select(names)).to_pylist():
                    number += 1
                    yield layout, number, record
    except Exception as error:
        error.add_note(f" after row {number}")
        raise


def _in_microseconds(batch: Any) -> Any:
    """pandas writes times in nanoseconds, which pyarrow can turn into Python objects only if pandas is installed."""
    import pyarrow

    for number, column in enumerate(batch.schema):
        if pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns":
            rounded = batch.column(number).cast(pyarrow.timestamp("us", column.type.tz), safe=False)
            batch = batch.set_column(number, column.name, rounded)
    return batch
