"""Reads blocks of tokens: checked, cached, and fetched ahead of need.

Shuffled rows come from all over a stream, so shards are read by byte range, a block at a time. Recent blocks stay in
memory, and those of a remote store also on disk. Every block is checked against its checksum, wherever it came from.
"""

import os
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from ...core.errors import DamagedError
from ...core.host import cache_folder
from ...core.order.shuffle import WINDOW_BLOCKS
from ...storage.store import Store, urls
from .shards import Stream, is_intact
from .tokens import Tokens

# Two shuffle windows are in use at a time, and a row can straddle two blocks.
_MEMORY_BLOCKS = 5 * WINDOW_BLOCKS
_FETCH_THREADS = 8
# One bad transfer is not damage.
_FETCH_ATTEMPTS = 2
# Eviction goes down to this share of the limit, so that the folder need not be listed for every block.
_SHARE_AFTER_EVICTION = 0.75
# The processes of a machine share the freed room. Each uses this fraction of the limit before it looks again.
_ROOM_DIVISOR = 32
_READ_TOKENS = 1 << 20


class DiskCache:
    """Saves fetching a block again in the next epoch. It is never trusted, and never needed."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._room = 0  # The bytes that may be written before the folder is listed again.
        self._lock = threading.Lock()

    def get(self, name: str) -> bytes | None:
        try:
            os.utime(self._folder / name)
            return (self._folder / name).read_bytes()
        except OSError:
            return None

    def put(self, name: str, data: bytes) -> None:
        with self._lock, suppress(OSError):
            if self._room < len(data):
                self._evict(len(data))
            if self._room >= len(data):
                self._room -= len(data)
                staged = self._folder / f"{secrets.token_hex(8)}.block"
                staged.write_bytes(data)
                staged.replace(self._folder / name)

    def _evict(self, wanted: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        files = []
        for path in self._folder.glob("*.block"):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= _SHARE_AFTER_EVICTION * self._max_bytes:
                break
            path.unlink(missing_ok=True)
            used -= size
        self._room = min(self._max_bytes - used, max(wanted, self._max_bytes // _ROOM_DIVISOR))


def cache_for(data: Store, gigabytes: float) -> DiskCache | None:
    if not gigabytes or urls.is_local(data.url):
        return None
    return DiskCache(cache_folder() / "blocks", int(gigabytes * 1e9))


class BlockReader:
    def __init__(self, data: Store, stream: Stream, disk: DiskCache | None = None) -> None:
        self.stream = stream
        self._data = data
        self._disk = disk
        self._blocks: OrderedDict[int, Future[bytes]] = OrderedDict()
        self._pool = ThreadPoolExecutor(_FETCH_THREADS)

    def prefetch(self, reads: Iterable[tuple[int, int]]) -> None:
        """Starts fetching what `read` will need for each start and length, as far as memory allows."""
        wanted = dict.fromkeys(block for start, length in reads for block in self.stream.blocks_of(start, length))
        for block in list(wanted)[: _MEMORY_BLOCKS // 2]:
            self._request(block)

    def read(self, start: int, length: int) -> Tokens:
        stream = self.stream
        stop = start + length
        runs = []
        for block in stream.blocks_of(start, length):
            data = self._request(block).result()
            first = block * stream.block_tokens
            count = stream.tokens_in(block)
            runs.append(Tokens.from_bytes(data, stream.dtype, count, start - first, min(stop - first, count)))
            start += len(runs[-1])
        return Tokens.join(runs)

    def read_stretch(self, start: int, length: int) -> Tokens:
        """Reads any number of tokens, whereas `read` needs at least two."""
        if not length:
            return Tokens.join([])
        first, count = widened(start, length)
        self.prefetch([(first, count)])
        return self.read(first, count)[start - first : start - first + length]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _request(self, block: int) -> Future[bytes]:
        fetch = self._blocks.get(block)
        # A fetch that failed ahead of need, in an outage, may well succeed now.
        if not fetch or (fetch.done() and fetch.exception()):
            self._blocks[block] = self._pool.submit(self._fetch, block)
            if len(self._blocks) > _MEMORY_BLOCKS:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(block)
        return self._blocks[block]

    def _fetch(self, block: int) -> bytes:
        shard, start, end = self.stream.locate(block)
        name = f"{shard.sha256}-{block}.block"
        if self._disk:
            data = self._disk.get(name)
            if data and is_intact(block, data):
                return data
        for _ in range(_FETCH_ATTEMPTS):
            data = self._data.read(shard.path, start, end)
            if data and is_intact(block, data):
                if self._disk:
                    self._disk.put(name, data)
                return data
        raise DamagedError(
            f"{self._data.url}/{shard.path} is missing or damaged at block {block}.",
            "Restore it from a copy. Or delete it, and run the config where the corpus is: its text is tokenized anew.",
        )


def widened(start: int, length: int) -> tuple[int, int]:
    """Widens a range to two tokens if it is shorter. Blocks are made for rows, which have at least two."""
    if length > 1:
        return start, length
    return max(0, start - 1), 2


def read_stretch(data: Store, stream: Stream, start: int, length: int) -> Tokens:
    with closing(BlockReader(data, stream)) as reader:
        return reader.read_stretch(start, length)


def read_ranges(data: Store, stream: Stream, ranges: Iterable[range]) -> Iterator[Tokens]:
    """Yields the tokens of these ranges, in runs that fit in memory."""
    if stream.tokens < 2:  # No block holds a lone token.
        return
    with closing(BlockReader(data, stream)) as reader:
        for tokens in ranges:
            for start in tokens[::_READ_TOKENS]:
                yield reader.read_stretch(start, min(_READ_TOKENS, tokens.stop - start))
