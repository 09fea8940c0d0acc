"""Rows that a person or a recovery chose to pass over, for example because they made the loss spike.

A skip names positions in a source's order, and not steps, so it still holds after a rollback or a new batch size. It
lapses if the source takes another order before the run gets there.
"""

import itertools
from collections.abc import Iterator

from ..records import Record
from .segments import NEVER, Segment, Segments, apportion, extended, first_step_where, segment_of, spans
from .shuffle import Order


class Skip(Record):
    """The positions from `start` up to `stop` in one order of one stream."""

    stream: str
    seq_len: int
    order: Order
    start: int
    stop: int
    mixture: tuple[int, ...]
    """Every part's position when the skip was made. Skips that share this are passed together."""
    is_made_up: bool = False
    """Whether a run that is counted in epochs trains on as many rows of the next epoch in their place."""


Skips = tuple[Skip, ...]


def skips_for(segments: Segments, step: int, batches: int, earlier: Skips) -> Skips:
    """Makes the skips for the `batches` that come after `step`, which are counted without the `earlier` ones."""
    first = segment_of(segments, step + 1)
    # The batches follow a shift of the mixture. Rows of another length have another order, which no skip can name yet.
    ahead = tuple(itertools.takewhile(lambda later: later.seq_len == first.seq_len, segments[segments.index(first) :]))
    while True:
        due = next_skip(ahead[-1], max(step, ahead[-1].after_step), earlier)
        if due is None:
            break
        ahead = extended(ahead, past_skips(ahead[-1], due, earlier))
    stops = segment_of(ahead, step + batches).positions_after(step + batches)
    return tuple(skips_between(first, first.positions_after(step), stops))


def next_skip(segment: Segment, step: int, skips: Skips) -> int | None:
    """The first step from `step` on after which the segment would train on a skipped row."""

    def reached(part: int, skip: Skip) -> int:
        return first_step_where(lambda later: segment.positions_after(later + 1)[part] > skip.start, step)

    # A part of weight 0 stands still, and meets its skips in the segment in which it is back.
    ahead = [(part, skip) for part, skip in skips_ahead(segment, step, skips) if segment.weights[part]]
    return min((reached(part, skip) for part, skip in ahead), default=None)


def past_skips(segment: Segment, step: int, skips: Skips) -> Segment:
    """The segment that follows `step`, with each part moved past the skips that it has come to."""
    now = segment.positions_after(step)
    after_next = segment.positions_after(step + 1)
    ahead = skips_ahead(segment, step, skips)
    moved = list(now)
    made_up_rows = segment.made_up_rows
    reached = {skip.mixture for part, skip in ahead if skip.start < after_next[part]}
    for part, skip in ahead:
        if skip.mixture in reached and (skip.start <= now[part] or skip.start < after_next[part]):
            if skip.is_made_up:
                made_up_rows += max(0, skip.stop - moved[part])
            moved[part] = max(moved[part], skip.stop)
    # The mixture counts the skipped rows as taken, so the later batches are those that it would have had.
    resumed = segment.resumed(step)
    rows = resumed.skipped_rows + sum(moved) - sum(now)
    shares = zip(moved, apportion(rows, segment.weights), strict=True)
    positions = tuple(position - share for position, share in shares)
    return resumed.replace(skipped_rows=rows, made_up_rows=made_up_rows, positions=positions)


def lapsed(segments: Segments, skips: Skips) -> set[Skip]:
    """The skips that do not hold, since their stream takes another order before it gets past them."""
    present = {identity for ancestry in segments[-1].streams for identity in ancestry}
    passed = set()
    for segment, end in spans(segments, NEVER):
        for part, skip in _applying(segment, skips):
            never_gets_there = end == NEVER and not segment.weights[part]
            if never_gets_there or segment.positions_after(end)[part] >= skip.stop:
                passed.add(skip)
        for part, ancestry in enumerate(segment.streams):
            for skip in skips:
                if skip.stream in ancestry and _taken_over_after(segment.order_of(part), skip):
                    passed.add(skip)
    return {skip for skip in skips if skip.stream in present} - passed


def _taken_over_after(order: Order, skip: Skip) -> bool:
    """Says whether an amendment at the very step of the skip made an order that goes on from the skip's end."""
    if not order.earlier:
        return False
    epoch, place = divmod(order.since, order.rows)
    position = order.recut.earlier_position if order.recut else epoch * order.earlier.rows + place
    from_here = order.earlier.seen_from(skip.start) == skip.order and position >= skip.stop
    return from_here or _taken_over_after(order.earlier, skip)


def skips_between(segment: Segment, starts: tuple[int, ...], stops: tuple[int, ...]) -> Iterator[Skip]:
    for part, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        if start < stop:
            stream = segment.streams[part][-1]
            order = segment.order_of(part).seen_from(start)
            yield Skip(stream=stream, seq_len=segment.seq_len, order=order, start=start, stop=stop, mixture=starts)


def _applying(segment: Segment, skips: Skips) -> Iterator[tuple[int, Skip]]:
    """Yields the skips that were made for the same stream, length and order as a part has here, each with its part."""
    for (part, ancestry), skip in itertools.product(enumerate(segment.streams), skips):
        same_rows = (skip.stream, skip.seq_len) == (ancestry[-1], segment.seq_len)
        if same_rows and skip.order == segment.order_of(part).seen_from(skip.start):
            yield part, skip


def skips_ahead(segment: Segment, step: int, skips: Skips) -> list[tuple[int, Skip]]:
    """Lists the skips that apply and that the segment has not got past after `step`."""
    return [(part, skip) for part, skip in _applying(segment, skips) if segment.positions_after(step)[part] < skip.stop]
