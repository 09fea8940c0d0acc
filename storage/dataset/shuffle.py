"""The order of a stream's rows: a permutation of blocks, then of the rows in each window of blocks.

A window's blocks come from all over the stream, so batches are well mixed, yet few blocks are needed at once.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ...core.records import Record

WINDOW_BLOCKS = 256


@lru_cache(maxsize=128)
def _permutation(size: int, key: str) -> NDArray[np.int64]:
    """Sorts by SplitMix64, written out here because NumPy's generators may change between releases."""
    seed = np.uint64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little"))
    mixed = seed + np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(mixed ^ (mixed >> np.uint64(31)), kind="stable")


@dataclass(frozen=True)
class Shuffle:
    key: str
    rows: int
    rows_per_block: int
    window_blocks: int = WINDOW_BLOCKS

    def take(self, position: int, count: int) -> NDArray[np.int64]:
        """The rows at `count` positions from `position`, which counts on through the epochs."""
        taken = [np.zeros(0, np.int64)]
        while count:
            epoch, place = divmod(position, self.rows)
            window, place = divmod(place, self.window_rows)
            taken.append(rows := self._rows(epoch, window, slice(place, place + count)))
            position, count = position + len(rows), count - len(rows)
        return np.concatenate(taken)

    @property
    def window_rows(self) -> int:
        """Windows are made equal, since a small last one would mix badly."""
        blocks = -(-self.rows // self.rows_per_block)
        windows = -(-blocks // self.window_blocks)
        return -(-blocks // windows) * self.rows_per_block

    def _rows(self, epoch: int, window: int, places: slice) -> NDArray[np.int64]:
        first = window * self.window_rows
        size = min(self.window_rows, self.rows - first)
        block, row = np.divmod(first + _permutation(size, f"{self.key}/{epoch}/{window}")[places], self.rows_per_block)
        # A last, partial block keeps its place, so that all the others are the same size.
        full = block < (full_blocks := self.rows // self.rows_per_block)
        block[full] = _permutation(full_blocks, f"{self.key}/{epoch}")[block[full]]
        rows: NDArray[np.int64] = block * self.rows_per_block + row
        return rows


class Order(Record):
    """The order of one source's rows. An epoch that is under way when it changes still has each row once."""

    key: str
    rows: int
    earlier: "Order | None" = None
    """The order that the epoch of `since` had up to there."""
    since: int = 0

    def seen_from(self, position: int) -> "Order":
        """The same order from `position` on, without the changes of past epochs."""
        return Order(key=self.key, rows=self.rows) if position // self.rows > self.since // self.rows else self

    def reshuffled(self, position: int, key: str) -> "Order":
        if position % self.rows == 0:
            return Order(key=key, rows=self.rows)
        return Order(key=key, rows=self.rows, earlier=self.seen_from(position), since=position)

    def grown(self, position: int, rows: int) -> tuple["Order", int]:
        """With rows added at the stream's end, and the position in it. An epoch that has just ended gets them too."""
        if rows == self.rows:
            return self, position
        if position == 0:
            return Order(key=self.key, rows=rows), 0
        epoch, last = divmod(position - 1, self.rows)
        since = epoch * rows + last + 1
        return Order(key=self.key, rows=rows, earlier=self.seen_from(position - 1), since=since), since

    def take(self, position: int, count: int, rows_per_block: int) -> NDArray[np.int64]:
        """The rows at `count` positions from `position`, which is not before `since`."""
        shuffle, changed = Shuffle(self.key, self.rows, rows_per_block), []
        if self.earlier and (left := (self.since // self.rows + 1) * self.rows - position) > 0:
            take = self._take_reshuffled if self.rows == self.earlier.rows else self._take_grown
            changed = list(take(self.earlier, shuffle, position, min(count, left)))
            position, count = position + min(count, left), count - min(count, left)
        return np.concatenate([*changed, shuffle.take(position, count)])

    def _take_reshuffled(
        self, earlier: "Order", shuffle: Shuffle, position: int, count: int
    ) -> Iterator[NDArray[np.int64]]:
        """Rows move only within their window, so that reading stays as cheap as it was."""
        while count:
            place = position % self.rows
            window_start = position - place % shuffle.window_rows
            first = max(self.since, window_start)
            size = min(window_start + shuffle.window_rows, position - place + self.rows) - first
            yield (rows := _reshuffled(earlier, first, size, shuffle)[position - first :][:count])
            position, count = position + len(rows), count - len(rows)

    def _take_grown(self, earlier: "Order", shuffle: Shuffle, position: int, count: int) -> Iterator[NDArray[np.int64]]:
        """The added rows are spread evenly among those that were left."""
        epoch, place = divmod(self.since, self.rows)
        added, left, taken = self.rows - earlier.rows, self.rows - place, position - self.since
        added_taken, remainder = divmod(taken * added, left)
        is_added = np.diff((remainder + np.arange(count + 1) * added) // left) > 0
        added_count, rows = int(is_added.sum()), np.empty(count, np.int64)
        among_added = Shuffle(f"{self.key}/after-{earlier.rows}", added, shuffle.rows_per_block)
        rows[is_added] = earlier.rows + among_added.take(added_taken, added_count)
        first = epoch * earlier.rows + place + taken - added_taken
        rows[~is_added] = earlier.take(first, count - added_count, shuffle.rows_per_block)
        yield rows


@lru_cache(maxsize=32)
def _reshuffled(earlier: Order, first: int, size: int, shuffle: Shuffle) -> NDArray[np.int64]:
    return earlier.take(first, size, shuffle.rows_per_block)[_permutation(size, f"{shuffle.key}/from-{first}")]
