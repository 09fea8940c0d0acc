"""Turns the streams that the split has held out into validation streams.

Usually they are the same streams. Two things call for a copy. Sources without weights share one held-out stream, and
each is to be scored apart. And a held-out document may have a copy in training after all: a tokenizer can give two
texts the same tokens, and a small source can hold out a document that a larger one keeps. Training must stay as it is,
so such a document is left out of validation.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...storage.store import Store
from .blocks import read_ranges
from .deduplication import HashLog
from .routes import HELD_OUT, StreamRouting
from .shards import Stream
from .split import documents_in


class HeldOutBySource:
    """Sources without weights share one held-out stream. This notes which of its tokens each of them gave."""

    def __init__(self) -> None:
        self.ranges: defaultdict[int, list[range]] = defaultdict(list)
        self._tokens = 0

    def add(self, route: StreamRouting, spans: Sequence[tuple[int, int]]) -> None:
        """`spans` divides the route's tokens by file: it has the source and the number of tokens of each stretch."""
        is_held = np.repeat(np.array(route.streams) == HELD_OUT, np.diff((0, *route.stops)))
        first = 0
        for source, tokens in spans:
            start = self._tokens
            self._tokens += int(np.count_nonzero(is_held[first : first + tokens]))
            first += tokens
            ranges = self.ranges[source]
            if ranges and ranges[-1].stop == start:
                start = ranges.pop().start
            if start < self._tokens:
                ranges.append(range(start, self._tokens))


def find_trained_on(data: Store, streams: Sequence[Stream], all_documents: HashLog) -> list[list[range]]:
    """Returns the tokens of each stream's documents that occur more often in the corpus than they are held out."""
    held: Counter[int] = Counter()
    for stream in streams:
        held.update(document.digest for document in documents_in(read_ranges(data, stream, [range(stream.tokens)])))
    trained = {digest for digest, count in all_documents.counts(held).items() if count > held[digest]}
    found: list[list[range]] = [[] for _ in streams]
    if trained:
        for stream, ranges in zip(streams, found, strict=True):
            documents = documents_in(read_ranges(data, stream, [range(stream.tokens)]))
            ranges += (range(it.start, it.stop) for it in documents if it.digest in trained)
    return found


def without_ranges(ranges: Iterable[range], holes: Sequence[range]) -> Iterator[range]:
    """`holes` are in order, and each lies within one range or outside all."""
    for tokens in ranges:
        start = tokens.start
        first, stop = (bisect.bisect_left(holes, edge, key=lambda hole: hole.start) for edge in (start, tokens.stop))
        for hole in holes[first:stop]:
            yield range(start, hole.start)
            start = hole.stop
        yield range(start, tokens.stop)
