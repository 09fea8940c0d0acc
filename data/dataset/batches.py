"""The batches of a run: for training by step, and for validation.

A training batch is a function of its step. The step's segment says how many rows each part of the mixture
gives, and the part's shuffled order says which. Nothing is carried from one batch to the next but caches, so a
run can resume at any step. Blocks are fetched ahead of need to hide the store's latency.

`unigram_loss` is the loss of guessing each token by its frequency, which any model that learns soon beats.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.order.recutting import Stretch
from ...core.order.segments import Segment, Segments, apportion, segment_of
from ...core.records import IGNORE
from ...storage.store import Store
from .blocks import BlockReader, DiskCache
from .manifest import read_manifest
from .shards import Stream
from .tokens import Tokens

# Blocks are fetched for this many tokens of the mixture beyond the present batch.
_LOOKAHEAD_TOKENS = 4 << 20
# A limited evaluation reads this many stretches of rows: spread over the stream, yet from few blocks.
_VALIDATION_STRETCHES = 64
# After every so many validation rows, the blocks of twice as many are requested.
_VALIDATION_PREFETCH_ROWS = 256


class Batch(NamedTuple):
    rows: NDArray[np.int64]
    """The shape is [rows, seq_len + 1]. All but the last column are the inputs."""
    targets: NDArray[np.int64]
    """[rows, seq_len], with IGNORE where there is no loss."""
    documents: NDArray[np.int64]
    """The shape is [rows, seq_len]. Inputs of the same document have the same number."""

    @classmethod
    def of(cls, rows: Sequence[Tokens], seq_len: int) -> "Batch":
        """Short rows are padded with tokens that are not targets."""
        ids = np.zeros((len(rows), seq_len + 1), np.int64)
        ends = np.zeros_like(ids, bool)
        is_target = np.zeros_like(ids, bool)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row.ids
            ends[index, : len(row)] = row.ends
            is_target[index, : len(row)] = row.targets
        documents = (np.cumsum(ends, axis=1) - ends)[:, :-1]
        return cls(ids, np.where(is_target, ids, IGNORE)[:, 1:], documents)


class Batches:
    def __init__(self, data: Store, segments: Segments, disk: DiskCache | None = None) -> None:
        self._data = data
        self._segments = segments
        self._disk = disk
        self._segment: Segment | None = None
        self._parts: list[_Part] = []
        self._maker = ThreadPoolExecutor(1)
        self._coming: tuple[int, Future[Batch]] | None = None

    def at(self, step: int, *, read_ahead: bool = True) -> Batch:
        """With `read_ahead`, the next step's batch is put together while the caller uses this one."""
        coming = self._coming
        self._coming = None
        # A batch that failed ahead of need, in an outage, may well succeed now. Asking for its exception also waits
        # for the thread, which must not use the readers while this one does.
        if coming and not coming[1].exception() and coming[0] == step:
            batch = coming[1].result()
        else:
            batch = self._make(step, read_ahead)
        if read_ahead:
            self._coming = step + 1, self._maker.submit(self._make, step + 1, read_ahead)
        return batch

    def stretches_at(self, step: int) -> list[tuple[int, list[Stretch]]]:
        """Says of each row of the step which part of the mixture it is from, and where it is in that part's rows."""
        requested = self._request(step, read_ahead=False)
        return [(part, row) for part, rows in enumerate(requested) for row in rows]

    def close(self) -> None:
        self._maker.shutdown(wait=False, cancel_futures=True)
        self._close_parts()

    def _make(self, step: int, read_ahead: bool) -> Batch:
        # Every part starts fetching before any is read, so that their waits overlap.
        requested = self._request(step, read_ahead)
        rows = [part.read(row) for part, its_rows in zip(self._parts, requested, strict=True) for row in its_rows]
        return Batch.of(rows, segment_of(self._segments, step).seq_len)

    def _request(self, step: int, read_ahead: bool) -> list[list[list[Stretch]]]:
        """Returns the rows that each part gives."""
        segment = segment_of(self._segments, step)
        if segment is not self._segment:
            streams = read_manifest(self._data, segment.dataset).at(segment.seq_len).train
            self._close_parts()
            readers = [BlockReader(self._data, stream, self._disk) for stream in streams]
            self._segment = segment
            self._parts = [_Part(reader, segment, part) for part, reader in enumerate(readers)]
        firsts = segment.positions_after(step - 1)
        stops = segment.positions_after(step)
        parts = zip(self._parts, firsts, stops, strict=True)
        return [part.request(first, stop - first, read_ahead) for part, first, stop in parts]

    def _close_parts(self) -> None:
        for part in self._parts:
            part.reader.close()


class _Part:
    """One part of the mixture, in its shuffled order."""

    def __init__(self, reader: BlockReader, segment: Segment, part: int) -> None:
        self.reader = reader
        self._seq_len = segment.seq_len
        self._row_tokens = reader.stream.row_tokens
        self._rows_per_block = max(1, reader.stream.block_tokens // segment.seq_len)
        self._order = segment.order_of(part)
        share = segment.weights[part] / sum(segment.weights)
        self._lookahead = min(segment.epoch_rows[part], 1 + int(share * _LOOKAHEAD_TOKENS / segment.seq_len))
        self._fetched = range(0)

    def request(self, position: int, count: int, read_ahead: bool) -> list[list[Stretch]]:
        """Returns where the tokens of `count` rows are, and starts fetching their blocks and those of later rows."""
        rows = self._prefetch(position, count)
        stop = position + count
        # The lookahead is refilled once a quarter of it is used up.
        if read_ahead and stop + self._lookahead * 3 // 4 not in self._fetched:
            first = self._fetched.stop if stop in self._fetched else stop
            self._fetched = range(position, stop + self._lookahead)
            self._prefetch(first, self._fetched.stop - first)
        return rows

    def read(self, row: list[Stretch]) -> Tokens:
        return _spliced([self.reader.read(start, length + 1) for start, length in row])

    def _prefetch(self, position: int, count: int) -> list[list[Stretch]]:
        numbers = self._order.take(position, count, self._rows_per_block).tolist()
        if self._row_tokens:
            rows = [[Stretch(number * self._row_tokens, self._seq_len)] for number in numbers]
        else:
            rows = [self._order.stretches(number, self._seq_len) for number in numbers]
        self.reader.prefetch((start, length + 1) for row in rows for start, length in row)
        return rows


def _spliced(runs: Sequence[Tokens]) -> Tokens:
    """Joins runs that each end with a target into one row. Nothing leads up to the first token of a later run."""
    if len(runs) == 1:
        return runs[0]
    row = Tokens.join([*(run[:-1] for run in runs), runs[-1][-1:]])
    seams = np.cumsum([len(run) - 1 for run in runs[:-1]])
    row.ends[seams - 1] = True
    row.targets[seams] = False
    return row


def validation_rows(reader: BlockReader, seq_len: int, most_tokens: int | None) -> Iterator[Tokens]:
    """Yields rows that score each token once. Under a limit, they come in stretches spread over the stream."""
    targets = max(0, reader.stream.length_in_rows - 1)
    stride = reader.stream.row_tokens or seq_len
    rows = -(-targets // seq_len)
    left = targets if most_tokens is None else min(targets, most_tokens)
    wanted = -(-left // seq_len)
    stretch = max(1, -(-wanted // _VALIDATION_STRETCHES))
    # Each stretch moves forward by its share of the rows that are left out.
    chosen = [row + (row // stretch * stretch) * (rows - wanted) // wanted for row in range(wanted)]
    for index, row in enumerate(chosen):
        length = min(seq_len, targets - row * seq_len, left)
        if index % _VALIDATION_PREFETCH_ROWS == 0:
            coming = chosen[index : index + 2 * _VALIDATION_PREFETCH_ROWS]
            reader.prefetch((later * stride, 2) for later in coming)
        yield reader.read(row * stride, length + 1)
        left -= length


def rows_of(runs: Iterable[Tokens], seq_len: int, most_tokens: int | None) -> Iterator[Tokens]:
    """Cuts tokens that are not in the store into consecutive rows, each of which starts on the last one's end."""
    rest = Tokens.join([])
    left = float("inf") if most_tokens is None else most_tokens
    for run in runs:
        rest = Tokens.join([rest, run])
        while len(rest) > min(seq_len, left):
            length = int(min(seq_len, left))
            yield rest[: length + 1]
            rest = rest[length:]
            left -= length
            if not left:
                return
    if len(rest) > 1:
        yield rest


_SAMPLED_BLOCKS = 8


def token_shares(data: Store, streams: Sequence[Stream], weights: Sequence[float]) -> dict[int, float]:
    """Estimates how common each target is, from a few blocks that are spread over the mixture. The sum is not 1."""
    shares = defaultdict[int, float](float)
    for stream, weight, blocks in zip(streams, weights, apportion(_SAMPLED_BLOCKS, weights), strict=True):
        starts = np.linspace(0, max(0, stream.tokens - 2), blocks, dtype=int) // stream.block_tokens
        with closing(BlockReader(data, stream)) as reader:
            read = [reader.read(block * stream.block_tokens, stream.tokens_in(block)) for block in set(starts.tolist())]
        targets = np.concatenate([tokens.ids[tokens.targets.astype(bool)] for tokens in read] or [np.empty(0, int)])
        for token, count in zip(*np.unique(targets, return_counts=True), strict=True):
            shares[token] += weight * count / len(targets)
    return shares


def unigram_loss(data: Store, streams: Sequence[Stream], weights: Sequence[float]) -> float | None:
    """Estimates the entropy of the targets."""
    shares = token_shares(data, streams, weights)
    total = sum(shares.values())
    if not total:
        return None
    chances = np.array(sorted(shares.values())) / total
    return round(float(-(chances * np.log(chances)).sum()), 4)
