"""Sends each token to the stream that it belongs in, and notes the way, so that packing can be undone."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...core.records import Record
from .tokens import Tokens

KEPT, HELD_OUT, LEFT_OUT = STREAMS = range(3)


class Route(Record):
    """Says where each stretch of a run of tokens goes."""

    stops: tuple[int, ...]
    streams: tuple[int, ...]
    cuts: tuple[int, ...]
    """A document that gives its tail to validation is made to end early, after each of these tokens."""

    def stretches(self) -> list[tuple[int, int, int]]:
        """Gives the start, stop and stream of each."""
        return [
            (*ends, stream) for ends, stream in zip(itertools.pairwise((0, *self.stops)), self.streams, strict=True)
        ]

    @property
    def lengths(self) -> list[int]:
        """Counts the tokens that go to each stream."""
        counts = np.bincount(np.array(self.streams, int), np.diff((0, *self.stops)), minlength=len(STREAMS))
        return list(map(int, counts))


def route_of(
    run: Tokens, offset: int, held_out: NDArray[np.int64], is_left_out: NDArray[np.bool_], *, validates: bool
) -> Route:
    """`held_out` has the edges of the split in a lot, where `run` starts at `offset`.

    `is_left_out` has a flag for each document that the run touches.
    Unless the lot `validates`, its split is left out too.
    """
    first, last = np.searchsorted(held_out, (offset, offset + len(run)), side="right")
    edges, document_stops = held_out[first:last] - offset, np.flatnonzero(run.ends) + 1
    changes = document_stops[np.flatnonzero(np.diff(is_left_out))]
    stops = np.setdiff1d(np.concatenate([edges, changes, [len(run)]]), [0])
    starts = np.concatenate([[0], stops])[:-1]
    is_held = np.searchsorted(held_out, starts + offset, side="right") % 2 == 1
    streams = np.where(is_held, HELD_OUT if validates else LEFT_OUT, KEPT)
    streams[is_left_out[np.searchsorted(document_stops, starts, side="right")]] = LEFT_OUT
    cuts = edges[~run.ends[edges - 1]] - 1
    return Route(stops=tuple(stops.tolist()), streams=tuple(streams.tolist()), cuts=tuple(cuts.tolist()))


def divide(run: Tokens, route: Route) -> list[Tokens]:
    """Returns the tokens for each stream."""
    ends = run.ends.copy()
    ends[list(route.cuts)] = True
    whole, stretches = Tokens(run.ids, ends, run.targets), route.stretches()
    return [Tokens.join([whole[start:stop] for start, stop, its in stretches if its == stream]) for stream in STREAMS]


def rejoin(divided: Sequence[Tokens], route: Route) -> Tokens:
    taken, parts = [0] * len(STREAMS), []
    for start, stop, stream in route.stretches():
        parts.append(divided[stream][taken[stream] : taken[stream] + stop - start])
        taken[stream] += stop - start
    ends = (whole := Tokens.join(parts)).ends.copy()
    ends[list(route.cuts)] = False
    return Tokens(whole.ids, ends, whole.targets)


class HeldOutBySource:
    """Sources without weights share one held-out stream. This notes which of its tokens each of them gave."""

    def __init__(self) -> None:
        self.ranges: defaultdict[int, list[range]] = defaultdict(list)
        self._tokens = 0

    def add(self, route: Route, spans: Sequence[tuple[int, int]]) -> None:
        """`spans` has the source and the number of tokens of each span that took this route."""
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
