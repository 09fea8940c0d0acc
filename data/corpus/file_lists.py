"""Lists of a corpus's files.

A corpus may have millions of files, and as Python objects they would take gigabytes. So a list is kept as blocks of
compressed JSON, the same in memory and in the store. The catch is that each pass over a list decodes it again, and
that it cannot be indexed.
"""

import base64
import itertools
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import core_schema

from .files import CorpusFile

_FILES_PER_BLOCK = 1000
"""Enough for zlib to find what the URLs share, and few enough to hold as objects."""


class _FileBlock(NamedTuple):
    files: int
    content: str
    """This is a JSON array, compressed with zlib, in base 64."""


@cache
def _adapter() -> TypeAdapter[list[CorpusFile]]:
    return TypeAdapter(list[CorpusFile])


class Files:
    """An immutable list of files. A file takes about 70 bytes here, and 600 as objects."""

    def __init__(self, files: Iterable[CorpusFile] = ()) -> None:
        self._blocks: list[_FileBlock] = []
        remaining = iter(files)
        while batch := list(itertools.islice(remaining, _FILES_PER_BLOCK)):
            content = zlib.compress(_adapter().dump_json(batch, exclude_defaults=True), level=1)
            self._blocks.append(_FileBlock(len(batch), base64.b64encode(content).decode()))

    def __iter__(self) -> Iterator[CorpusFile]:
        for block in self._blocks:
            yield from _adapter().validate_json(zlib.decompress(base64.b64decode(block.content)))

    def __len__(self) -> int:
        return sum(block.files for block in self._blocks)

    def __add__(self, other: "Files") -> "Files":
        return self._from_blocks([*self._blocks, *other._blocks])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Files) or len(self) != len(other):
            return False
        if self._blocks == other._blocks:
            return True
        # The same files may be divided into other blocks.
        return all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    @property
    def first(self) -> CorpusFile:
        return next(iter(self))

    @classmethod
    def _from_blocks(cls, blocks: list[_FileBlock]) -> "Files":
        files = cls()
        files._blocks = blocks
        return files

    @classmethod
    def _validated(cls, value: Any) -> "Files":
        if isinstance(value, Files):
            return value
        if isinstance(value, dict):
            return cls._from_blocks([_FileBlock(*block) for block in value["chunks"]])
        return cls(_adapter().validate_python(value))  # Format 1 has a plain list.

    def _serialized(self) -> dict[str, Any]:
        return {"chunks": [list(block) for block in self._blocks]}

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        serialization = core_schema.plain_serializer_function_ser_schema(cls._serialized)
        return core_schema.no_info_plain_validator_function(cls._validated, serialization=serialization)


def in_packing_order(files: Files) -> Files:
    """Sorts by when the files joined the run, and then by content, so that their names make no difference."""
    # While it is sorted, each file is one string of bytes, which is far smaller than its objects.
    lines = []
    for number, file in enumerate(files):
        sort_key = f"{file.lot:09} {file.order_key} {number:012}\n"
        lines.append(sort_key.encode() + _adapter().dump_json([file], exclude_defaults=True))
    lines.sort()
    return Files(_adapter().validate_json(line.partition(b"\n")[2])[0] for line in lines)


def keys_of(files: Files) -> Counter[str]:
    return Counter(file.key for file in files)


def without(files: Files, others: Files) -> Files:
    """Removes `others` from `files`, comparing by content. Each of `others` takes away one copy."""
    to_remove = keys_of(others)

    def is_extra(file: CorpusFile) -> bool:
        to_remove[file.key] -= 1
        return to_remove[file.key] < 0

    return Files(filter(is_extra, files))
