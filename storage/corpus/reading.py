"""Reads the documents of a file, whatever its format."""

from collections.abc import Iterator
from typing import Any

from ...core.errors import BadInputError
from .documents import Conversation, Passage, Tally
from .fields import Layout, documents_in, find_layout, no_text_field
from .inventory import CorpusFile, Files
from .json_records import read_json
from .plain import read_text
from .streams import open_text, read_head, text_encoding
from .tables import read_arrow, read_csv
from .token_files import ForeignTokens, read_token_file, token_layout

Item = Passage | Conversation | ForeignTokens


def tally_for(file: CorpusFile) -> Tally:
    return Tally(file.blob.url, skip_bad_records=file.reading.bad_records == "skip")


def read_file(file: CorpusFile, tally: Tally) -> Iterator[Item]:
    url, reading = file.blob.url, file.reading
    if file.holds_tokens:
        yield from _read_tokens(file)
    elif reading.format in ("parquet", "arrow"):
        for layout, where, record in read_arrow(url, reading.text_field, parquet=reading.format == "parquet"):
            yield from documents_in(record, layout, where, tally)
    else:
        yield from _read_decoded(file, tally)


def _read_decoded(file: CorpusFile, tally: Tally) -> Iterator[Item]:
    url, reading = file.blob.url, file.reading
    head_bytes = read_head(url)
    encoding = text_encoding(head_bytes, reading.encoding) or "utf-8-sig"
    head = head_bytes.decode(encoding, "ignore").replace("\r\n", "\n").replace("\r", "\n")
    with open_text(url, encoding) as stream:
        if reading.format == "text" or not head:
            yield from read_text(stream, reading.separator, tally)
        elif reading.format in ("csv", "tsv"):
            layout, rows = read_csv(stream, head, reading.text_field, tally, tabs=reading.format == "tsv")
            for where, row in rows:
                yield from documents_in(row, layout, where, tally)
        else:
            yield from _json_documents(read_json(stream, head, tally), reading.text_field, tally)


def _json_documents(records: Iterator[tuple[str, Any]], text_field: str | None, tally: Tally) -> Iterator[Item]:
    """The first object settles the layout, unless it is a bad record that may be skipped."""
    layout = failure = None
    for where, record in records:
        if layout is None and isinstance(record, dict):
            strings = [name for name, value in record.items() if isinstance(value, str | None)]
            if not (layout := find_layout(list(record), text_field, strings if len(record) == 1 else ())):
                failure = failure or no_text_field(f"{tally.url}, {where},", list(record), text_field)
                if not tally.skip_bad_records:
                    raise failure
        yield from documents_in(record, layout or Layout("text", (text_field or "text",)), where, tally)
    if failure and layout is None:
        raise failure


def _read_tokens(file: CorpusFile) -> Iterator[ForeignTokens]:
    index_url = file.index.url if file.index else None
    layout = token_layout(file.blob.url, file.blob.size, str(file.reading.format), file.reading.dtype, index_url)
    if file.mask and file.mask.size != layout.count:
        raise BadInputError(
            f"{file.mask.url} has {file.mask.size:,} bytes, but {file.blob.url} has {layout.count:,} tokens.",
            "A mask has one byte for each token. Check that the two belong together, and the `dtype`.",
        )
    return read_token_file(file.blob.url, layout, file.mask.url if file.mask else None)


def require_documents(part: Files, name: str) -> None:
    """Reads as far as the first document, so that an empty or unreadable source is refused at once."""
    if not any(next(read_file(file, tally_for(file)), None) for file in part):
        raise BadInputError(f"{name} holds no text: every document is empty.", "Point it at files with text in them.")
