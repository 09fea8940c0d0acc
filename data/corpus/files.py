"""A file of the corpus: where it is, how it is read, and the hash of its bytes.

A run knows its files by content, so they can be moved or renamed without being tokenized again. The keys below hash a
file's bytes together with the way it is read. Stored runs hold these fields and depend on these keys, so a change to
either changes what those runs read.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator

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

    @property
    def outermost(self) -> "Blob":
        return self.archive.outermost if self.archive else self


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
    """Format 1 did not record this. It gave conversations other tokens, so the flag is a part of their key."""
    rules: Rules = Rules.V2
    """The rules of its corpus, for a worker that gets only the file. The first two versions read a file alike."""
    splits_at_markers: bool = False
    """Whether it is plain text in which `<|endoftext|>` may stand between documents."""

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


def some_names(names: list[str], most: int = 5) -> str:
    """Lists names for a message, as in `a, b and 3 more`."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most:,} more"
    return listed
