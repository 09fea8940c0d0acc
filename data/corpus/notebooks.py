"""Reads Jupyter notebooks.

As plain text, a notebook is mostly JSON, outputs and pictures in base 64. So it is read as one document that holds the
text and code of its cells. Outputs and embedded pictures are counted as left out.
"""

import re
from collections.abc import Iterator
from typing import Any

from .documents import NOT_UTF8, BadRecordError, Passage, SkipCounter, field_of, has_surrogate, passages, text_of
from .json_records import read_json
from .streams import TextStream

_EMBEDDED_FILE = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,[A-Za-z0-9+/=]{100,}")


def read_notebook(stream: TextStream, counter: SkipCounter) -> Iterator[Passage]:
    if not stream.head.strip():
        counter.skipped["empty texts"] += 1
    for number, notebook in read_json(stream, counter):
        try:
            sources = [_source_of(cell, counter) for cell in _cells_of(notebook)]
        except BadRecordError as error:
            counter.bad_record(number, error)
            continue
        yield from passages(["\n\n".join(source for source in sources if source.strip())], counter)


def _cells_of(notebook: Any) -> list[Any]:
    """Up to version 3 of the format, cells lay in worksheets."""
    sheets = _require_list(field_of(notebook, "worksheets", required=False) or [notebook])
    return [cell for sheet in sheets for cell in _require_list(field_of(sheet, "cells"))]


def _require_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise BadRecordError(f"expected a list of a notebook's cells, not {type(value).__name__}")
    return value


def _source_of(cell: Any, counter: SkipCounter) -> str:
    source = field_of(cell, "source", required=False) or cell.get("input")  # Version 3 has code under `input`.
    text = "".join(map(text_of, source)) if isinstance(source, list) else text_of(source)
    if has_surrogate(text):
        raise BadRecordError(NOT_UTF8)
    if cell.get("outputs"):
        counter.skipped["outputs of notebook cells"] += 1
    text, embedded = _EMBEDDED_FILE.subn("", text)
    if embedded:
        counter.skipped["pictures in notebooks"] += embedded
    return text.replace("\r\n", "\n").rstrip("\n")
