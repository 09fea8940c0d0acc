"""Divides a large file into ranges that can be read apart.

Workers can then share one file, and a restart skips the ranges that are done. A cut must not change the tokens, so it
falls between two lines of JSON, two row groups of Parquet, or two words of plain text. A compressed file, a CSV file
and a JSON array cannot be entered in the middle, so each is one range.
"""

import re
from typing import IO, NamedTuple

from .compression import is_compressed
from .files import Blob, CorpusFile
from .json_files import is_json_lines
from .streams import HEAD_BYTES, is_utf8, open_raw, text_encoding
from .table_files import parquet_group_sizes
from .text_files import END_OF_TEXT
from .token_files import token_layout

RANGE_BYTES = 64 << 20
"""About the size of a range: small enough to lose to a kill, and large enough to be worth a file of tokens."""

# A place to cut is looked for in this many blocks of this size. If there is none, the range just grows.
_MAX_SEARCH_BLOCKS = 16
_SEARCH_BYTES = 1 << 20
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class FileRange(NamedTuple):
    """A part of a file. It counts bytes in text, row groups in Parquet, and tokens in a file of tokens."""

    start: int = 0
    stop: int | None = None
    """The last range of a file has no stop."""


WHOLE = FileRange()


def ranges_of(file: CorpusFile) -> list[FileRange]:
    """The ranges depend on the file's content alone, so every machine finds the same."""
    cuts = _cuts(file) if file.blob.size > RANGE_BYTES else []
    return [FileRange(start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def _cuts(file: CorpusFile) -> list[int]:
    if file.holds_tokens:
        layout = token_layout(file)
        tokens_per_range = RANGE_BYTES // layout.dtype.itemsize
        return list(range(tokens_per_range, layout.count, tokens_per_range))
    with open_raw(file.blob, _SEARCH_BYTES) as raw:
        head = raw.read(HEAD_BYTES)
        if is_compressed(head):
            return []
        if file.reading.format == "parquet":
            return _parquet_cuts(file.blob)
        return _text_cuts(file, raw, head)


def _parquet_cuts(blob: Blob) -> list[int]:
    """Cuts before each row group that starts past another multiple of RANGE_BYTES."""
    cuts = []
    offset = 0
    previous_offset = 0
    for group, size in enumerate(parquet_group_sizes(blob)):
        if offset // RANGE_BYTES > previous_offset // RANGE_BYTES:
            cuts.append(group)
        previous_offset = offset
        offset += size
    return cuts


def _text_cuts(file: CorpusFile, raw: IO[bytes], head: bytes) -> list[int]:
    """Cuts at the first safe place after each multiple of RANGE_BYTES."""
    reading = file.reading
    size = file.blob.size
    is_jsonl = reading.format in ("json", "jsonl") and is_json_lines(head.decode("utf-8-sig", "ignore"))
    if text_encoding(head, reading.encoding) not in ("utf-8", "utf-8-sig"):
        return []
    if not is_jsonl and reading.format != "text":
        return []
    separator = END_OF_TEXT if file.splits_at_markers else reading.separator or ""

    def cut_after(offset: int) -> int:
        """Returns 0 if it finds no place."""
        for start in range(offset, offset + _MAX_SEARCH_BLOCKS * _SEARCH_BYTES, _SEARCH_BYTES):
            raw.seek(min(start, size))
            block = raw.read(_SEARCH_BYTES)
            position = block.find(b"\n") + 1 if is_jsonl else _between_words(block, separator)
            if position:
                return start + position
        return 0

    cuts = {cut_after(offset) for offset in range(RANGE_BYTES, size, RANGE_BYTES)}
    return sorted(cuts - {0, size})


def _between_words(block: bytes, separator: str) -> int:
    """Returns a position before a single space that is no part of a separator, or 0 if there is none."""
    if separator == " ":
        return 0
    printable = set(range(ord("!"), ord("~") + 1))
    letters = re.escape(bytes(printable - set(separator.encode())))
    before_a_space = re.compile(b"[%s](?= [%s])" % (letters, letters))
    match = before_a_space.search(block, block.find(b"\n") + 1)
    if not match:
        return 0
    # A line that is not UTF-8 is one bad record, so it must not be cut. The block may start inside a character.
    line_start = block.rfind(b"\n", 0, match.start()) + 1
    line = block[line_start:].partition(b"\n")[0]
    return match.end() if is_utf8(line.lstrip(_UTF8_CONTINUATION_BYTES)) else 0
