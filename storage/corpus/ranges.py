"""Divides a large file into ranges that can be read apart, so that workers share it and a restart skips ahead."""

import itertools
import re
from typing import NamedTuple

from .compression import is_compressed
from .files import CorpusFile
from .json_records import is_json_lines
from .plain import END_OF_TEXT
from .streams import HEAD_BYTES, is_utf8, open_raw, text_encoding
from .tables import parquet_group_sizes
from .token_files import token_layout

RANGE_BYTES = 64 << 20

_SEARCH_BYTES = 1 << 20
_SEARCHES = 16


class FileRange(NamedTuple):
    """In bytes of text, row groups of Parquet, or tokens."""

    start: int = 0
    stop: int | None = None
    """The last range of a file has no stop."""


WHOLE = FileRange()


def ranges_of(file: CorpusFile) -> list[FileRange]:
    """They depend on the file's content alone. A compressed file, a table of text or a JSON array is read in one go."""
    cuts = _cuts(file) if file.blob.size > RANGE_BYTES else []
    return [FileRange(start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def _cuts(file: CorpusFile) -> list[int]:
    blob, reading = file.blob, file.reading
    if file.holds_tokens:
        layout = token_layout(file)
        return list(range(0, layout.count, RANGE_BYTES // layout.dtype.itemsize))[1:]
    with open_raw(blob, _SEARCH_BYTES) as raw:
        if is_compressed(head := raw.read(HEAD_BYTES)):
            return []
        if reading.format == "parquet":
            marks = [before // RANGE_BYTES for before in itertools.accumulate([0, *parquet_group_sizes(blob)[:-1]])]
            return [group for group in range(1, len(marks)) if marks[group] > marks[group - 1]]
        is_lines = reading.format in ("json", "jsonl") and is_json_lines(head.decode("utf-8-sig", "ignore"))
        if text_encoding(head, reading.encoding) not in ("utf-8", "utf-8-sig"):
            return []
        if not is_lines and reading.format != "text":
            return []
        separator = END_OF_TEXT if file.splits_at_markers else reading.separator or ""

        def cut_after(offset: int) -> int:
            for start in range(offset, offset + _SEARCHES * _SEARCH_BYTES, _SEARCH_BYTES):
                raw.seek(min(start, file.blob.size))
                block = raw.read(_SEARCH_BYTES)
                if found := block.find(b"\n") + 1 if is_lines else _between_words(block, separator):
                    return start + found
            return 0

        return sorted(set(map(cut_after, range(RANGE_BYTES, file.blob.size, RANGE_BYTES))) - {0, file.blob.size})


def _between_words(block: bytes, separator: str) -> int:
    """A place before a single space, in a line that is valid and away from any separator. Else 0."""
    letters = re.escape(bytes(set(range(ord("!"), ord("~") + 1)) - set(separator.encode())))
    pattern = re.compile(b"[%s](?= [%s])" % (letters, letters))
    if separator == " " or not (match := pattern.search(block, block.find(b"\n") + 1)):
        return 0
    line = block[block.rfind(b"\n", 0, match.start()) + 1 :].partition(b"\n")[0]
    return match.end() if is_utf8(line.lstrip(bytes(range(0x80, 0xC0)))) else 0
