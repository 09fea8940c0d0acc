"""Parquet and Arrow, read a row at a time."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...core.errors import BadInputError, missing_extra
from .access import REMOTE_BLOCK_BYTES
from .fields import Layout, find_layout, no_text_field
from .files import Blob
from .streams import open_bytes

_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
_FIRST_ROWS = 64
_FIRST_BLOCK_BYTES = 1 << 20

Row = tuple[Layout, int, Any]


def _pyarrow(blob: Blob) -> Any:
    try:
        import pyarrow
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("arrow", f"Reading {blob.url}") from None
    return pyarrow


@contextmanager
def _opened(blob: Blob, block_bytes: int = REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    pyarrow = _pyarrow(blob)
    with open_bytes(blob, block_bytes) as file:
        try:
            yield file
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # the disk or the network, and not the content
                raise
            raise BadInputError(
                f"{blob.url} is truncated or damaged{''.join(getattr(error, '__notes__', ()))}: {error}",
                "Download or copy it again. The files that were already tokenized are kept.",
            ) from None


def parquet_group_sizes(blob: Blob) -> list[int]:
    """Returns the bytes of each row group before compression."""
    with _opened(blob) as file:
        metadata = _pyarrow(blob).parquet.read_metadata(file)
        return [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]


def column_names(blob: Blob, format: str) -> list[str]:
    with _opened(blob) as file:
        schema = _pyarrow(blob).parquet.read_schema(file) if format == "parquet" else _arrow(blob, file).schema
        return list(schema.names)


def read_parquet(blob: Blob, text_field: str | None, start: int, stop: int | None) -> Iterator[Row]:
    """The row groups from `start` to `stop`."""
    with _opened(blob) as file:
        table = _pyarrow(blob).parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        layout = _layout(blob, table.schema_arrow, text_field)

        def batches() -> Iterator[Any]:
            for number in range(table.num_row_groups)[start:stop]:
                group = table.metadata.row_group(number)
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // (1 + group.total_byte_size))
                yield from table.iter_batches(rows, [number], list(layout.fields), use_threads=False)

        yield from _rows(batches(), layout, sum(table.metadata.row_group(group).num_rows for group in range(start)))


def read_arrow(blob: Blob, text_field: str | None) -> Iterator[Row]:
    """The file layout, or the stream layout that the `datasets` library saves."""
    with _opened(blob) as file:
        table = _arrow(blob, file)
        yield from _rows(_batches_of(table), _layout(blob, table.schema, text_field), 0)


def _arrow(blob: Blob, file: IO[bytes]) -> Any:
    ipc, has_footer = _pyarrow(blob).ipc, file.read(6) == b"ARROW1"
    file.seek(0)
    return ipc.open_file(file) if has_footer else ipc.open_stream(file)


def first_rows(blob: Blob, format: str, text_field: str | None) -> Iterator[tuple[Layout | None, Any]]:
    """Yields a few rows with every column that may hold text."""
    with _opened(blob, _FIRST_BLOCK_BYTES) as file:
        if format == "parquet":
            table = _pyarrow(blob).parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            schema = table.schema_arrow
            batches = table.iter_batches(_FIRST_ROWS, columns=_columns_with_text(schema), use_threads=False)
        else:
            table = _arrow(blob, file)
            schema, batches = table.schema, _batches_of(table)
        layout = find_layout(schema.names, text_field, _string_columns(schema))
        columns = _columns_with_text(schema)
        rows = (row for batch in batches for row in batch.slice(0, _FIRST_ROWS).select(columns).to_pylist())
        yield from ((layout, row) for row in itertools.islice(rows, _FIRST_ROWS))


def _columns_with_text(schema: Any) -> list[str]:
    """A picture or a recording has a path beside its bytes, and is too large to read for that."""
    return [field.name for field in schema if "string" in str(field.type) and "binary" not in str(field.type)]


def _string_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if "string" in str(field.type).partition("<")[0]]


def _batches_of(arrow: Any) -> Iterator[Any]:
    has_footer = hasattr(arrow, "get_batch")
    return map(arrow.get_batch, range(arrow.num_record_batches)) if has_footer else iter(arrow)


def _layout(blob: Blob, schema: Any, text_field: str | None) -> Layout:
    texts = _string_columns(schema)
    layout = find_layout(schema.names, text_field, texts)
    if not layout or layout.fields[0] not in schema.names:
        raise no_text_field(blob.url, dict.fromkeys(schema.names) | dict.fromkeys(texts, ""), text_field)
    return layout


def _rows(batches: Iterator[Any], layout: Layout, number: int) -> Iterator[Row]:
    try:
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                for record in batch.slice(start, _BATCH_ROWS).select(list(layout.fields)).to_pylist():
                    yield layout, (number := number + 1), record
    except Exception as error:
        error.add_note(f" after row {number}")
        raise
