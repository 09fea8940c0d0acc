"""The order of a stream's rows: a permutation of blocks, then of the rows in each window of blocks.

A window's blocks come from all over the stream, so batches are well mixed, yet few blocks are needed at once.

A source's order may change in the middle of an epoch: it gets a new seed, more rows, or rows of another length. The new
`Order` then refers to the earlier one, and the rest of that epoch has just the text that the earlier one had left.
"""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..records import Record
from .recutting import CutRows, Stretch, cut_into_rows

WINDOW_BLOCKS = 256
"""More blocks in a window would mix batches better, and a reader would have to hold more of them in memory."""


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
    """A plain shuffle of `rows` rows, which is another in each epoch."""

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
            rows = self._rows(epoch, window, slice(place, place + count))
            taken.append(rows)
            position += len(rows)
            count -= len(rows)
        return np.concatenate(taken)

    def window_around(self, position: int) -> range:
        """Returns the positions of the window that `position` is in."""
        place = position % self.rows
        first = position - place % self.window_rows
        return range(first, min(first + self.window_rows, position - place + self.rows))

    def windows_from(self, position: int, stop: int) -> Iterator[range]:
        """Yields the positions up to `stop` in windows, of which the first may have been begun."""
        while position < stop:
            window = range(position, self.window_around(position).stop)
            yield window
            position = window.stop

    @property
    def window_rows(self) -> int:
        """Windows are made equal, since a small last one would mix badly."""
        blocks = -(-self.rows // self.rows_per_block)
        windows = -(-blocks // self.window_blocks)
        return -(-blocks // windows) * self.rows_per_block

    def _rows(self, epoch: int, window: int, places: slice) -> NDArray[np.int64]:
        first = window * self.window_rows
        size = min(self.window_rows, self.rows - first)
        slots = first + _permutation(size, f"{self.key}/{epoch}/{window}")[places]
        block, row = np.divmod(slots, self.rows_per_block)
        # A last, partial block keeps its place, so that all the others are the same size.
        full_blocks = self.rows // self.rows_per_block
        full = block < full_blocks
        block[full] = _permutation(full_blocks, f"{self.key}/{epoch}")[block[full]]
        rows: NDArray[np.int64] = block * self.rows_per_block + row
        return rows


class Recut(Record):
    """Says that the text which an earlier order had left of its epoch is cut into rows of another length."""

    seq_len: int
    earlier_seq_len: int
    earlier_position: int
    earlier_rows_per_block: int


class Handover(Record):
    """Longer rows are planned to take over at `position`. The rows before it are chosen to leave long stretches."""

    position: int
    seq_len: int
    longer_seq_len: int


class _Window(NamedTuple):
    """Rows that an order has left of an epoch, and whose blocks are read together."""

    size: int
    is_begun: bool
    rows: Callable[[], NDArray[np.int64]]


class Order(Record):
    """The order of one source's rows. An epoch that is under way when it changes still has its text once.

    Row N starts at token N * seq_len. After a `recut`, the rows in the rest of that epoch have negative numbers, and
    `stretches` says where their tokens are.
    """

    key: str
    rows: int
    earlier: "Order | None" = None
    """The order that the epoch of `since` had up to there."""
    since: int = 0
    """The position at which this order took over from `earlier`."""
    recut: Recut | None = None
    handover: Handover | None = None

    def seen_from(self, position: int) -> "Order":
        """The same order from `position` on, without the changes of past epochs."""
        if position // self.rows > self.since // self.rows:
            return Order(key=self.key, rows=self.rows, handover=self.handover)
        return self

    def reshuffled(self, position: int, key: str) -> "Order":
        """Returns the order that goes on from `position` under a new key."""
        if position % self.rows == 0:
            return Order(key=key, rows=self.rows)
        return Order(key=key, rows=self.rows, earlier=self.seen_from(position), since=position)

    def grown(self, position: int, rows: int) -> tuple["Order", int]:
        """Returns the order with rows added at the stream's end, and the position in it.

        An epoch that has just ended gets the new rows too.
        """
        if rows == self.rows:
            return self, position
        if position == 0:
            return Order(key=self.key, rows=rows), 0
        epoch, last = divmod(position - 1, self.rows)
        since = epoch * rows + last + 1
        return Order(key=self.key, rows=rows, earlier=self.seen_from(position - 1), since=since), since

    def cut_anew(self, key: str, rows: int, recut: Recut) -> tuple["Order", int]:
        """Returns the order of `rows` rows of another length that goes on from this one, and the position in it."""
        epoch, place = divmod(recut.earlier_position, self.rows)
        if place == 0:
            return Order(key=key, rows=rows), epoch * rows
        earlier = self.seen_from(recut.earlier_position)
        rows_left = sum(count for _, count in _recut_windows(earlier, recut))
        since = (epoch + 1) * rows - rows_left
        if rows_left == 0:
            return Order(key=key, rows=rows), since
        return Order(key=key, rows=rows, earlier=earlier, since=since, recut=recut), since

    def take(self, position: int, count: int, rows_per_block: int) -> NDArray[np.int64]:
        """The rows at `count` positions from `position`, which is not before `since`."""
        rows = self._take(position, count, rows_per_block)
        if self.handover:
            window = self._window_around(self.handover.position, rows_per_block)
            first = max(position, window.start)
            stop = min(position + count, window.stop)
            if first < stop:
                arranged = _arranged_for_handover(self, window, rows_per_block)
                rows[first - position : stop - position] = arranged[first - window.start : stop - window.start]
        return rows

    def stretches(self, row: int, seq_len: int) -> list[Stretch]:
        """Says where a row's inputs are in the stream. Nearly every row is one stretch."""
        if row >= 0:
            return [Stretch(row * seq_len, seq_len)]
        assert self.earlier
        if not self.recut:
            return self.earlier.stretches(row, seq_len)
        position = -1 - row
        number, window = _recut_window_around(self, position)
        return _recut_rows(self, number).stretches(position - window.start)

    def _changed_until(self) -> int:
        """Returns the end of the epoch that the earlier order began."""
        return (self.since // self.rows + 1) * self.rows if self.earlier else 0

    def _take(self, position: int, count: int, rows_per_block: int) -> NDArray[np.int64]:
        shuffle = Shuffle(self.key, self.rows, rows_per_block)
        changed = min(count, self._changed_until() - position)
        if not self.earlier or changed <= 0:
            return shuffle.take(position, count)
        if self.recut:
            rows = [-1 - np.arange(position, position + changed)]
        elif self.rows == self.earlier.rows:
            rows = list(self._take_reshuffled(self.earlier, shuffle, position, changed))
        else:
            rows = [self._take_grown(self.earlier, shuffle, position, changed)]
        return np.concatenate([*rows, shuffle.take(position + changed, count - changed)])

    def _window_around(self, position: int, rows_per_block: int) -> range:
        if self.recut and position < self._changed_until():
            return _recut_window_around(self, position)[1]
        window = Shuffle(self.key, self.rows, rows_per_block).window_around(position)
        return range(max(window.start, self.since), window.stop)

    def _windows_left(self, position: int, stop: int, rows_per_block: int) -> list[_Window]:
        """Divides the rows from `position` up to `stop`, which ends its epoch, by the blocks that they lie in."""
        shuffle = Shuffle(self.key, self.rows, rows_per_block)

        def own(positions: range, whole: range) -> _Window:
            rows = partial(self.take, positions.start, len(positions), rows_per_block)
            return _Window(len(positions), positions != whole, rows)

        if position == stop:
            return []
        if not self.earlier or position >= self._changed_until():
            return [own(left, shuffle.window_around(left.start)) for left in shuffle.windows_from(position, stop)]
        if self.recut:
            unfinished = (window for window in _recut_positions(self) if position < window.stop)
            return [own(range(max(position, window.start), window.stop), window) for window in unfinished]
        if self.rows == self.earlier.rows:
            window = shuffle.window_around(position)
            later = self.earlier._windows_left(window.stop, stop, rows_per_block)
            return [own(range(position, window.stop), window), *later]
        earlier_position, added, added_taken = self._grown_at(self.earlier, shuffle, position)
        windows = self.earlier._windows_left(earlier_position, stop // self.rows * self.earlier.rows, rows_per_block)
        for positions in added.windows_from(added_taken, added.rows):
            rows = partial(_take_after, self.earlier.rows, added, positions)
            windows.append(_Window(len(positions), positions != added.window_around(positions.start), rows))
        return windows

    def _take_reshuffled(
        self, earlier: "Order", shuffle: Shuffle, position: int, count: int
    ) -> Iterator[NDArray[np.int64]]:
        """Rows move only within their window, so that reading stays as cheap as it was."""
        while count:
            window = shuffle.window_around(position)
            first = max(self.since, window.start)
            rows = _reshuffled(earlier, first, window.stop - first, shuffle)[position - first :][:count]
            yield rows
            position += len(rows)
            count -= len(rows)

    def _take_grown(self, earlier: "Order", shuffle: Shuffle, position: int, count: int) -> NDArray[np.int64]:
        """The added rows are spread evenly among those that were left."""
        earlier_position, added, added_taken = self._grown_at(earlier, shuffle, position)
        left = self.rows - self.since % self.rows
        remainder = (position - self.since) * added.rows % left
        is_added = np.diff((remainder + np.arange(count + 1) * added.rows) // left) > 0
        added_count = int(is_added.sum())
        rows = np.empty(count, np.int64)
        rows[is_added] = _take_after(earlier.rows, added, range(added_taken, added_taken + added_count))
        rows[~is_added] = earlier.take(earlier_position, count - added_count, shuffle.rows_per_block)
        return rows

    def _grown_at(self, earlier: "Order", shuffle: Shuffle, position: int) -> tuple[int, Shuffle, int]:
        """Returns the position in the earlier order, the order of the added rows, and the position in that."""
        epoch, place = divmod(self.since, self.rows)
        added = Shuffle(f"{self.key}/after-{earlier.rows}", self.rows - earlier.rows, shuffle.rows_per_block)
        taken = position - self.since
        added_taken = taken * added.rows // (self.rows - place)
        return epoch * earlier.rows + place + taken - added_taken, added, added_taken


def _take_after(first_row: int, shuffle: Shuffle, positions: range) -> NDArray[np.int64]:
    return first_row + shuffle.take(positions.start, len(positions))


@lru_cache(maxsize=32)
def _reshuffled(earlier: Order, first: int, size: int, shuffle: Shuffle) -> NDArray[np.int64]:
    return earlier.take(first, size, shuffle.rows_per_block)[_permutation(size, f"{shuffle.key}/from-{first}")]


@lru_cache(maxsize=32)
def _recut_windows(earlier: Order, recut: Recut) -> list[tuple[_Window, int]]:
    """Lists the windows that were left, each with the number of rows that it gives at the new length.

    A window that was begun comes last, since its unseen text lies in short stretches.
    """
    stop = (recut.earlier_position // earlier.rows + 1) * earlier.rows
    windows = earlier._windows_left(recut.earlier_position, stop, recut.earlier_rows_per_block)
    windows.sort(key=lambda window: window.is_begun)
    return [(window, window.size * recut.earlier_seq_len // recut.seq_len) for window in windows]


@lru_cache(maxsize=32)
def _recut_positions(order: Order) -> list[range]:
    """Gives the positions that each of those windows takes in the new order."""
    assert order.earlier
    assert order.recut
    counts = (count for _, count in _recut_windows(order.earlier, order.recut))
    edges = itertools.accumulate(counts, initial=order.since)
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def _recut_window_around(order: Order, position: int) -> tuple[int, range]:
    windows = _recut_positions(order)
    number = bisect.bisect_right(windows, position, key=lambda window: window.stop)
    return number, windows[number]


@lru_cache(maxsize=32)
def _recut_rows(order: Order, number: int) -> CutRows:
    assert order.earlier
    assert order.recut
    window, _ = _recut_windows(order.earlier, order.recut)[number]
    seq_len = order.recut.earlier_seq_len
    unseen = [stretch for row in window.rows().tolist() for stretch in order.earlier.stretches(row, seq_len)]
    key = f"{order.key}/recut-{order.since}/{number}"
    return cut_into_rows(unseen, order.recut.seq_len, lambda size: _permutation(size, key))


@lru_cache(maxsize=32)
def _arranged_for_handover(order: Order, window: range, rows_per_block: int) -> NDArray[np.int64]:
    """Rearranges a window so that the rows before the handover make up whole rows of the longer length."""
    assert order.handover
    handover = order.handover
    rows = order._take(window.start, len(window), rows_per_block)
    starts = np.array([order.stretches(row, handover.seq_len)[0].start for row in rows.tolist()])
    # Shuffle the long rows, and take the short rows of one after the other until the handover.
    long_rows, long_row_of = np.unique(starts // handover.longer_seq_len, return_inverse=True)
    ranks = _permutation(len(long_rows), f"{order.key}/handover-{handover.position}")[long_row_of]
    comes_first = np.zeros(len(rows), bool)
    comes_first[np.lexsort((starts, ranks))[: handover.position - window.start]] = True
    return np.concatenate([rows[comes_first], rows[~comes_first]])
