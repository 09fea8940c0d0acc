"""Cuts the text that an epoch has left into rows of another length.

That text lies in stretches between the rows that were trained on. Each stretch gives as many unbroken rows as it can.
What remains of the stretches is joined into further rows, in which each counts as a document of its own. So no
text is repeated, and less than one row is passed over.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Stretch(NamedTuple):
    """Consecutive input tokens. The token after them is their last target."""

    start: int
    length: int


class CutRows(NamedTuple):
    """The unbroken rows come first, since a run that ends early then never needs the others."""

    seq_len: int
    unbroken: NDArray[np.int64]
    """The first token of each unbroken row."""
    joined: NDArray[np.int64]
    """For each joined row, its start among the remainders as if they were laid end to end."""
    remainder_starts: NDArray[np.int64]
    remainder_edges: NDArray[np.int64]
    """Laid end to end, remainder N runs from edge N to edge N + 1."""

    def stretches(self, row: int) -> list[Stretch]:
        if row < len(self.unbroken):
            return [Stretch(int(self.unbroken[row]), self.seq_len)]
        at = int(self.joined[row - len(self.unbroken)])
        stop = at + self.seq_len
        found = []
        while at < stop:
            number = int(np.searchsorted(self.remainder_edges, at, side="right")) - 1
            length = min(stop, int(self.remainder_edges[number + 1])) - at
            found.append(Stretch(int(self.remainder_starts[number] + at - self.remainder_edges[number]), length))
            at += length
        return found


def cut_into_rows(unseen: Sequence[Stretch], seq_len: int, permutation: Callable[[int], NDArray[np.int64]]) -> CutRows:
    """Makes as many rows as the tokens of `unseen` fill, shuffled by `permutation`."""
    starts, lengths = np.array(sorted(unseen), np.int64).T
    # Merge the stretches that touch.
    follows_a_gap = np.append(True, starts[1:] != (starts + lengths)[:-1])
    lengths = np.add.reduceat(lengths, np.flatnonzero(follows_a_gap))
    starts = starts[follows_a_gap]

    counts, remainders = np.divmod(lengths, seq_len)
    place_in_stretch = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    unbroken = np.repeat(starts, counts) + place_in_stretch * seq_len
    edges = np.append(0, np.cumsum(remainders))
    return CutRows(
        seq_len=seq_len,
        unbroken=unbroken[permutation(len(unbroken))],
        joined=permutation(int(edges[-1]) // seq_len) * seq_len,
        remainder_starts=starts + counts * seq_len,
        remainder_edges=edges,
    )
