"""The files of a corpus: where each is, how it is read, and the hash of its bytes.

A run knows its files by content, so they can be moved or renamed without being tokenized again. Stored runs hold
these fields and depend on these keys, so a change to either changes what those runs read.

A corpus may have millions of files, so a list of them is kept as blocks of compressed JSON, the same in memory and in
the store. The catch is that each pass over a list decodes it again, and that it cannot be indexed.
"""

import base64
import fnmatch
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, TypeAdapter
from pydantic_core import core_schema

from ...core.config import Reading
from ...storage.store import digest_of
from .rules import Rules

TOKEN_FORMATS = ("bin", "npy", "llmc", "megatron")


@lru_cache
def _interned(reading: Reading) -> Reading:
    """Returns one object for all equal readings, so that a million files do not each hold their own."""
    return reading


# A corpus may have a million files, and a Record takes five times the memory of these.
@dataclass(frozen=True, slots=True)
class Blob:
    """The bytes at one URL."""

    url: str
    size: int
    stamp: str
    """The modification time or ETag. It is empty where there is none, so that the file is always hashed."""
    sha256: str = ""
    """Empty until the file is hashed."""
    options: str = ""
    """The JSON text of the source's `storage_options`."""
    archive: "Blob | None" = None
    """The archive that the file is a member of. `url` is then the archive's URL followed by the member's name."""
    in_parts: bool = False
    """Only excerpts of it are read, so a server is asked for little more than each read needs."""

    @property
    def outermost(self) -> "Blob":
        return self.archive.outermost if self.archive else self


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The part of a file that a sample has taken. It is read as if it were all of the file."""

    asked: tuple[int, int]
    """It holds what begins between these two offsets, and is found again by them."""
    start: int
    stop: int
    """This and `start` count bytes in text, row groups in Parquet, and tokens in a file of tokens."""
    offset: int
    size: int
    """It is stored in this many bytes from `offset`."""
    sha256: str = ""
    """Empty until it is hashed. The rest of its file never is."""


@dataclass(frozen=True, slots=True)
class CorpusFile:
    """A file together with all that decides which documents it yields."""

    blob: Blob
    reading: Annotated[Reading, AfterValidator(_interned)]
    mask: Blob | None = None
    """For a file of tokens, the file that says which of them are targets."""
    index: Blob | None = None
    """Megatron's `.idx`."""
    lot: int = 0
    """The group of files with which it joined its source. Later groups are packed last, so earlier rows stay."""
    held_out: float = 0.0
    """The share that was split off for validation. It stays out of training once validation has sources of its own."""
    earlier_validation: str = ""
    """It joined when the run had other validation sources, which `Corpus.earlier_validation` has under this key."""
    source: int = 0
    """Among pooled sources, it comes from the one with this number."""
    holds_conversations: bool = False
    """`Rules.V1` never sets this. It gives conversations other tokens, so the flag is a part of their key."""
    rules: Rules = Rules.V2
    """The rules of its corpus, for a worker that gets only the file. The first two versions read a file alike."""
    splits_at_markers: bool = False
    """Whether it is plain text in which `<|endoftext|>` may stand between documents."""
    sample: str = ""
    """It is a part of the sampled source that has this key in `Corpus.samples`."""
    excerpt: Excerpt | None = None
    validates: bool = True
    """False for the parts after a sample's opening. What the split draws from them is left out."""

    @property
    def size(self) -> int:
        """The bytes that are read of it."""
        return self.excerpt.size if self.excerpt else self.blob.size

    @property
    def blobs(self) -> list[Blob]:
        return [blob for blob in (self.blob, self.mask, self.index) if blob]

    def with_blobs(self, change: Callable[[Blob], Blob]) -> "CorpusFile":
        mask = change(self.mask) if self.mask else None
        index = change(self.index) if self.index else None
        return replace(self, blob=change(self.blob), mask=mask, index=index)

    @property
    def tokens_key(self) -> str:
        """Equal for files that yield the same documents, wherever they are, as long as they have no bad record."""
        if self.rules < Rules.V3:
            return self._content_key
        return hashlib.sha256(f"{self._content_key} {self.rules.value} {self.splits_at_markers}".encode()).hexdigest()

    @property
    def key(self) -> str:
        """Like `tokens_key`, but it also depends on whether bad records are skipped."""
        return self.tokens_key + self._skip_mark

    @property
    def order_key(self) -> str:
        """Files are packed in this order. It leaves out the rules, so that new rules do not reorder the files."""
        return self._content_key + self._skip_mark

    @property
    def _content_key(self) -> str:
        parts = [blob.sha256 if blob else "" for blob in (self.blob, self.mask, self.index)]
        if self.excerpt:
            parts = ["excerpt", self.excerpt.sha256]
        parts.append(_reading_key(self.reading))
        if self.holds_conversations:
            parts.append("conversations")
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    @property
    def _skip_mark(self) -> str:
        return "+skip" if self.skips_bad_records else ""

    @property
    def skips_bad_records(self) -> bool:
        return self.reading.bad_records == "skip"

    @property
    def holds_tokens(self) -> bool:
        return self.reading.format in TOKEN_FORMATS


@lru_cache
def _reading_key(reading: Reading) -> str:
    return digest_of(reading.model_dump(exclude_defaults=True, exclude={"bad_records"}))


def is_under(file: CorpusFile, path: str) -> bool:
    """Says whether a source's path names the file, going by their text alone."""
    url = file.blob.outermost.url
    return url == path or url.startswith(f"{path}/") or fnmatch.fnmatchcase(url, path)


def abbreviate_names(names: list[str], most: int = 5) -> str:
    """Lists names for a message, as in `a, b and 3 more`."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most:,} more"
    return listed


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
        return cls._from_blocks([_FileBlock(*block) for block in value["chunks"]])

    @classmethod
    def from_json_list(cls, files: list[dict[str, Any]]) -> "Files":
        return cls(_adapter().validate_python(files))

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
        sort_key = f"{file.lot:09} {not file.validates:d} {file.order_key} {number:012}\n"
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
