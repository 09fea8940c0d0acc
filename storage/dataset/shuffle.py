"""The order of a stream's rows: a permutation of blocks, then of the rows in each window of blocks.

A window's blocks come from all over the stream, so batches are well mixed, yet few blocks are needed at once.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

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
            window, place = divmod(place, self._window_rows)
            taken.append(rows := self._rows(epoch, window, slice(place, place + count)))
            position, count = position + len(rows), count - len(rows)
        return np.concatenate(taken)

    @property
    def _window_rows(self) -> int:
        """Windows are made equal, since a small last one would mix badly."""
        blocks = -(-self.rows // self.rows_per_block)
        windows = -(-blocks // self.window_blocks)
        return -(-blocks // windows) * self.rows_per_block

    def _rows(self, epoch: int, window: int, places: slice) -> NDArray[np.int64]:
        first = window * self._window_rows
        size = min(self._window_rows, self.rows - first)
        block, row = np.divmod(first + _permutation(size, f"{self.key}/{epoch}/{window}")[places], self.rows_per_block)
        # A last, partial block keeps its place, so that all the others are the same size.
        full = block < (full_blocks := self.rows // self.rows_per_block)
        block[full] = _permutation(full_blocks, f"{self.key}/{epoch}")[block[full]]
        rows: NDArray[np.int64] = block * self.rows_per_block + row
        return rows
