"""Chooses the validation tokens by the content of each document."""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .tokens import Tokens

LONG_TOKENS = 1 << 20
"""A document longer than this gives its tail to validation, rather than all of itself or nothing."""

_DRAWS = 1 << 64
_RESERVES = 64
_HASHED_TOKENS = 1 << 16  # So many stay in the processor's cache.

Edges: TypeAlias = "array[int]"


class Document(NamedTuple):
    start: int
    stop: int
    digest: int
    """This is the hash of its tokens and its loss mask."""


class SplitStats(NamedTuple):
    """What one pass over the documents learns."""

    documents: int
    content: int
    """The sum of the documents' hashes, which does not depend on their order."""
    held_out: NDArray[np.int64]
    """The start and stop of each stretch of validation tokens, in one ascending list."""


class _Reserves:
    """The documents with the lowest draws, each with its copies."""

    def __init__(self) -> None:
        self._by_draw: dict[int, Edges] = {}
        self._ceiling = _DRAWS

    def offer(self, draw: int, start: int, stop: int) -> None:
        if draw < self._ceiling:
            self._by_draw.setdefault(draw, array("q")).extend((start, stop))
            if len(self._by_draw) > _RESERVES:
                self._ceiling = max(self._by_draw)
                del self._by_draw[self._ceiling]

    def added_to(self, edges: Edges) -> Iterator[Edges]:
        """With one more document each time."""
        for draw in sorted(self._by_draw):
            edges = array("q", sorted(edges + self._by_draw[draw]))
            yield edges


def documents_in(runs: Iterable[Tokens]) -> Iterator[Document]:
    """The runs in which a document arrives make no difference."""
    digest, start, offset = hashlib.sha256(), 0, 0
    for run in (long[at : at + _HASHED_TOKENS] for long in runs for at in range(0, len(long), _HASHED_TOKENS)):
        content, hashed = (run.ids.astype("<u4") << 1 | run.targets).data, 0
        for stop in (np.flatnonzero(run.ends) + 1).tolist():
            digest.update(content[hashed:stop])
            yield Document(start, offset + stop, int.from_bytes(digest.digest()))
            digest, start, hashed = hashlib.sha256(), offset + stop, stop
        digest.update(content[hashed:])
        offset += len(run)


def split_stats_of(documents: Callable[[], Iterable[Document]], share: float, *, may_cut: bool = True) -> SplitStats:
    """A document is held out if its hash falls within the share, so its copies all land on one side.

    A conversation must keep its end, so without `may_cut` one whole document is the last resort.
    """

    def tail(start: int, stop: int) -> tuple[int, int]:
        return max(start + 1, stop - max(2, round(share * (stop - start)))), stop

    count = content = tokens = 0
    drawn, tails, reserves = array("q"), array("q"), _Reserves()
    for start, stop, digest in documents():
        count, content, tokens = count + 1, content + digest, tokens + stop - start
        if share and stop - start > LONG_TOKENS:
            drawn.extend(tail(start, stop))
            tails.extend(tail(start, stop))
        elif share:
            if (draw := digest % _DRAWS) < share * _DRAWS:
                drawn.extend((start, stop))
            reserves.offer(draw, start, stop)

    # With few documents the draw may take far too little or too much. Then take the lowest draws, or every tail.
    least, most = tokens * share / 5, tokens * min(max(5 * share, 0.1), (1 + share) / 2)
    held_out, held = array("q"), 0
    for edges in itertools.chain([drawn], reserves.added_to(tails)):
        if held < (size := sum(edges[1::2]) - sum(edges[::2])) <= most:
            held_out, held = edges, size
            if held >= least:
                break
    if share and not held_out and not may_cut:
        lowest = next(reserves.added_to(tails), tails)
        held_out = lowest if sum(lowest[1::2]) - sum(lowest[::2]) < tokens else held_out
    elif share and not held_out:
        held_out.extend(edge for start, stop, _ in documents() for edge in tail(start, stop))
    return SplitStats(count, content % (1 << 256), np.array(held_out, np.int64))
