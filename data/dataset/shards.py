"""The packed form of a stream of tokens: shards made of blocks that each carry a checksum.

A shard is one object in the store, named by its hash. Its blocks have a fixed size, so a reader can fetch and
check any one of them by byte range. Each block repeats the first token of the next, which is the target of its
own last token. The writer also counts the words that the tokens spell, without decoding them.
"""

import copy
import hashlib
from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.records import Record
from ...storage.store import Store, StoredFile, digest_of
from .tokens import Tokens, stored_size


class WordCounter:
    """Words are separated by ASCII white space, and by tokens that spell nothing, such as end-of-text."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        # One table, since looking an id up costs far more than taking its bits apart.
        self._traits = np.array([_traits_of(text) for text in spellings], np.uint32)

    def count(self, ids: NDArray[Any], *, continued: bool) -> int:
        """With `continued`, the first id was counted already, and only says whether a word is under way."""
        traits = self._traits.take(ids)
        ends_in_word = traits[:-1] & 1
        next_starts_in_word = traits[1:] >> 1
        shared_words = int(np.count_nonzero(ends_in_word & next_starts_in_word))
        new = traits[1:] if continued else traits
        return int((new >> 2).sum()) - shared_words


def _traits_of(text: bytes) -> int:
    """From the lowest bit: whether it ends inside a word, whether it starts inside one, and its number of words."""
    traits = len(text.split()) << 2
    if text[-1:].strip():
        traits |= 1
    if text[:1].strip():
        traits |= 2
    return traits


BLOCK_TOKENS = 1 << 16
SHARD_BLOCKS = 128
SHARD_FOLDER = "shards"
_CHECKSUM_BYTES = 16


class Stream(Record):
    """Block N holds the tokens from N * block_tokens, and one more, so a row that ends with it needs no other."""

    tokens: int
    targets: int
    words: int | None = None
    """Separated by white space, in the text that the tokens spell. None with tokens made elsewhere."""
    dtype: str
    block_tokens: int
    shard_blocks: int
    shards: tuple[StoredFile, ...]
    prefixes: tuple[str, ...] = ()
    """The identities of the shorter streams that this one begins with, from before files were added."""
    prefix_tokens: tuple[int, ...] = ()
    """Those streams had this many tokens."""
    row_tokens: int = 0
    """Padded rows of whole documents have this many tokens each. Other rows share their last token with the next."""

    @property
    def length_in_rows(self) -> int:
        """The tokens that a stream without padded rows would need for as many rows, which share their last tokens."""
        if not self.row_tokens:
            return self.tokens
        rows = self.tokens // self.row_tokens
        return self.tokens - rows + 1

    @property
    def identity(self) -> str:
        return digest_of([shard.sha256 for shard in self.shards])

    @property
    def ancestry(self) -> tuple[str, ...]:
        """The identities that the stream has had as files were added to it, and last its present one."""
        return (*self.prefixes, self.identity)

    def tokens_in(self, block: int) -> int:
        return min(self.block_tokens + 1, self.tokens - block * self.block_tokens)

    def blocks_of(self, start: int, length: int) -> range:
        return range(start // self.block_tokens, (start + length - 2) // self.block_tokens + 1)

    def shards_of(self, start: int, length: int) -> tuple[StoredFile, ...]:
        blocks = self.blocks_of(start, length)
        return self.shards[blocks[0] // self.shard_blocks : blocks[-1] // self.shard_blocks + 1]

    def locate(self, block: int) -> tuple[StoredFile, int, int]:
        """The shard and the range of its bytes."""
        shard, place = divmod(block, self.shard_blocks)
        start = place * (stored_size(self.block_tokens + 1, self.dtype) + _CHECKSUM_BYTES)
        return (self.shards[shard], start, start + stored_size(self.tokens_in(block), self.dtype) + _CHECKSUM_BYTES)


def stored_shards(data: Store) -> set[str]:
    return {f"{SHARD_FOLDER}/{name}" for name in data.names(SHARD_FOLDER)}


def _checksum(block: int, payload: bytes) -> bytes:
    return hashlib.sha256(block.to_bytes(8, "little") + payload).digest()[:_CHECKSUM_BYTES]


def is_intact(block: int, data: bytes) -> bool:
    return _checksum(block, data[:-_CHECKSUM_BYTES]) == data[-_CHECKSUM_BYTES:]


class StreamWriter:
    """Shards are named by content, so those in `stored` are not sent again. One goes up while the next is filled."""

    def __init__(self, data: Store, dtype: str, stored: Container[str], words: WordCounter | None = None) -> None:
        self._data = data
        self._dtype = dtype
        self._stored = stored
        self._word_counter = words
        self._waiting: list[Tokens] = []
        self.tokens = 0
        self._targets = 0
        self._words = 0
        self._blocks = 0
        self._shard: list[bytes] = []
        """These blocks have no checksum yet."""
        self._shards: list[Future[StoredFile]] = []
        self._prefixes: list[Stream] = []
        self._uploads = True
        self._uploader = ThreadPoolExecutor(1)

    def add(self, tokens: Tokens) -> None:
        self._waiting.append(tokens)
        self.tokens += len(tokens)
        if self.tokens > (self._blocks + 1) * BLOCK_TOKENS:
            rest = Tokens.join(self._waiting)
            while len(rest) > BLOCK_TOKENS:
                self._add_block(rest[: BLOCK_TOKENS + 1])
                rest = rest[BLOCK_TOKENS:]
            self._waiting = [rest]

    def mark_prefix(self) -> None:
        """Notes the identity that the stream would have if it ended here."""
        ended = copy.copy(self)
        ended._shard = self._shard.copy()
        ended._shards = self._shards.copy()
        ended._uploads = False
        self._prefixes.append(ended.finish())

    def finish(self) -> Stream:
        rest = Tokens.join(self._waiting)
        if len(rest) > 1:
            self._add_block(rest)
        if self._shard:
            self._end_shard()
        return Stream(
            tokens=self.tokens,
            targets=self._targets,
            words=self._words if self._word_counter else None,
            dtype=self._dtype,
            block_tokens=BLOCK_TOKENS,
            shard_blocks=SHARD_BLOCKS,
            shards=tuple(shard.result() for shard in self._shards),
            prefixes=tuple(prefix.identity for prefix in self._prefixes),
            prefix_tokens=tuple(prefix.tokens for prefix in self._prefixes),
        )

    def close(self) -> None:
        """Waits for an upload that is under way."""
        self._uploader.shutdown()

    def _add_block(self, tokens: Tokens) -> None:
        self._shard.append(tokens.to_bytes(self._dtype))
        if self._word_counter:
            self._words += self._word_counter.count(tokens.ids, continued=self._blocks > 0)
        self._blocks += 1
        self._targets += int(np.count_nonzero(tokens.targets[1:]))
        if self._blocks % SHARD_BLOCKS == 0:
            self._end_shard()

    def _end_shard(self) -> None:
        if self._shards:
            self._shards[-1].result()  # Waiting for the last upload bounds the shards in memory.
        self._shards.append(self._uploader.submit(self._upload, self._shard, self._blocks - len(self._shard)))
        self._shard = []

    def _upload(self, blocks: list[bytes], first: int) -> StoredFile:
        parts = []
        for number, block in enumerate(blocks, first):
            parts += [block, _checksum(number, block)]
        shard = b"".join(parts)
        sha256 = hashlib.sha256(shard).hexdigest()
        path = f"{SHARD_FOLDER}/{sha256}.bin"
        if self._uploads and path not in self._stored:
            self._data.write(path, shard)
        return StoredFile(path=path, size=len(shard), sha256=sha256)
