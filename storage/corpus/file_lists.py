"""Lists of a corpus's files. There may be millions, so they are kept compressed, in memory and in the store."""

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

_CHUNK_FILES = 1000


class _Chunk(NamedTuple):
    files: int
    content: str
    """This is a JSON array, compressed with zlib, in base 64."""


@cache
def _adapter() -> TypeAdapter[list[CorpusFile]]:
    return TypeAdapter(list[CorpusFile])


class Files:
    """A file takes about 70 bytes here, and 600 as objects."""

    def __init__(self, files: Iterable[CorpusFile] = ()) -> None:
        self._chunks: list[_Chunk] = []
        rest = iter(files)
        while some := list(itertools.islice(rest, _CHUNK_FILES)):
            content = zlib.compress(_adapter().dump_json(some, exclude_defaults=True), level=1)
            self._chunks.append(_Chunk(len(some), base64.b64encode(content).decode()))

    def __iter__(self) -> Iterator[CorpusFile]:
        for chunk in self._chunks:
            yield from _adapter().validate_json(zlib.decompress(base64.b64decode(chunk.content)))

    def __len__(self) -> int:
        return sum(chunk.files for chunk in self._chunks)

    def __add__(self, other: "Files") -> "Files":
        return self._of([*self._chunks, *other._chunks])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Files) or len(self) != len(other):
            return False
        return self._chunks == other._chunks or all(one == two for one, two in zip(self, other, strict=True))

    @property
    def first(self) -> CorpusFile:
        return next(iter(self))

    @classmethod
    def _of(cls, chunks: list[_Chunk]) -> "Files":
        files = cls()
        files._chunks = chunks
        return files

    @classmethod
    def _validated(cls, value: Any) -> "Files":
        if isinstance(value, Files):
            return value
        if isinstance(value, dict):
            return cls._of([_Chunk(*chunk) for chunk in value["chunks"]])
        return cls(_adapter().validate_python(value))  # Format 1 has a plain list.

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        stored = core_schema.plain_serializer_function_ser_schema(lambda it: {"chunks": list(map(list, it._chunks))})
        return core_schema.no_info_plain_validator_function(cls._validated, serialization=stored)


def in_packing_order(files: Files) -> Files:
    """By content within each lot, so that names make no difference."""
    # Each file waits as one string of bytes, which is far smaller than its objects.
    dump = _adapter().dump_json
    lines = sorted(
        f"{file.lot:09} {file.order_key} {number:012}\n".encode() + dump([file], exclude_defaults=True)
        for number, file in enumerate(files)
    )
    return Files(_adapter().validate_json(line.partition(b"\n")[2])[0] for line in lines)


def keys_of(files: Files) -> Counter[str]:
    return Counter(file.key for file in files)


def without(files: Files, others: Files) -> Files:
    """Compared by content. Each of `others` takes away one copy."""
    left = keys_of(others)

    def is_extra(file: CorpusFile) -> bool:
        left[file.key] -= 1
        return left[file.key] < 0

    return Files(filter(is_extra, files))
