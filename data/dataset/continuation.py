"""Lays out the segments of the steps to come: the stretches of steps with one dataset, row length, batch and mixture.

An amendment, a change of the length schedule, a point of the weight schedule or a skip each starts a new segment. Each
part of the mixture must then go on from where it stood, so that it neither repeats nor misses text. A part is
recognized by its stream's ancestry: the hashes that the stream has had as files were added. A stream that has lost
files has other rows, and starts again.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from ...core.config import Config
from ...core.config.data import MixturePoint
from ...core.config.recipe import LengthChange
from ...core.errors import BadInputError
from ...core.order.segments import (
    PAST_OFFSET,
    Segment,
    Segments,
    StreamHashes,
    apportion,
    epochs_at_share,
    extended,
    first_step_where,
    segment_of,
    spans,
    step_at_share,
    step_at_tokens,
)
from ...core.order.shuffle import Handover, Order, Recut
from ...core.order.skips import Skips, next_skip, past_skips
from ..corpus.rules import CURRENT_RULES, Rules
from . import shards
from .manifest import WHOLE

_FIELDS_THAT_DECIDE_BATCHES = ("streams", "seed", "seq_len", "batch_rows", "weights", "whole_epochs")


class Place(NamedTuple):
    """Where a part stood when it was last in the mixture."""

    segment: Segment
    part: int
    position: int

    @property
    def ancestry(self) -> StreamHashes:
        return self.segment.streams[self.part]


def continued(
    segments: Segments,
    step: int,
    config: Config,
    manifest: str,
    part_tokens: Sequence[int],
    streams: Sequence[StreamHashes] = (),
    skips: Skips = (),
    by_length: Mapping[int, Sequence[int]] = {},
    rules: Rules = CURRENT_RULES,
    epoch_words: int | None = None,
) -> Segments:
    """Returns the segments with which `config` goes on after `step`.

    Without `streams`, parts are known by their number. `part_tokens` has the size of each part. Where rows hold whole
    documents, the sizes depend on the row length, and `by_length` has them.
    """
    for length in sorted(config.train.seq_lens, reverse=True):
        _require_a_row(config, length, by_length.get(length, part_tokens), whole=length in by_length)
    streams = streams or numbered_streams(manifest, len(part_tokens))

    def fresh(step: int, seq_len: int, weights: tuple[float, ...]) -> Segment:
        return _fresh(config, manifest, by_length.get(seq_len, part_tokens), streams, step, seq_len, weights)

    def start_of_point(point: MixturePoint, segments: Segments, step: int) -> int:
        return _start_of_point(point, config, segments, step, epoch_words)

    segments = tuple(segment for segment in segments if segment.after_step <= step)
    lengths = list(config.train.seq_len_schedule)
    seq_len = config.train.seq_len
    while lengths and _start_of(lengths[0], segments, step) <= step:
        seq_len = lengths.pop(0).seq_len
    points = list(config.data.weight_schedule)
    weights = config.data.weights
    while segments and points and start_of_point(points[0], segments, step) <= step:
        weights = config.data.weights_at(points.pop(0))
    first = fresh(step, seq_len, weights)
    if len(segments) > 1 and segments[-1].after_step == step and not _alike(segments[-1], first):
        # No step has used the last segment, so undoing its amendment leaves no trace.
        segments = segments[:-1]
        while next_skip(segments[-1], step, skips) == step:
            segments = extended(segments, past_skips(segments[-1], step, skips))

    def shifted(segments: Segments, point: MixturePoint) -> Segments:
        last = segments[-1]
        start = start_of_point(point, segments, max(step, last.after_step))
        return _joined(segments, fresh(start, last.seq_len, config.data.weights_at(point)), rules)

    def joined(segments: Segments, new: Segment) -> Segments:
        result = _joined(segments, new, rules)
        has_new_rows = not segments or segments[-1].seq_len != new.seq_len
        # An offset counts on the order that an earlier run had.
        if has_new_rows and lengths and rules >= Rules.V3 and not config.data.offset_tokens:
            return (*result[:-1], _with_handovers(result, lengths, reduce(shifted, points, result)))
        return result

    segments = joined(segments, first)
    # Add the changes of length, the points and the skips that are still to come, whichever is due first.
    while True:
        last = segments[-1]
        step = max(step, last.after_step)
        length_step = _start_of(lengths[0], segments, step) if lengths else None
        point_step = start_of_point(points[0], segments, step) if points else None
        skip_step = next_skip(last, step, skips)
        due = min((each for each in (length_step, point_step, skip_step) if each is not None), default=None)
        if due is None:
            return segments
        if due == length_step:
            segments = joined(segments, fresh(due, lengths.pop(0).seq_len, last.weights))
        elif due == point_step:
            segments = shifted(segments, points.pop(0))
        else:
            segments = extended(segments, past_skips(last, due, skips))


def numbered_streams(manifest: str, parts: int) -> tuple[StreamHashes, ...]:
    return tuple((f"{manifest}#{part}",) for part in range(parts))


def places(segments: Segments, step: int, streams: Sequence[StreamHashes]) -> list[Place | None]:
    """For each stream, where it stood after `step` or when it left the mixture. None if its rows are new."""
    newest_first = [
        Place(segment, part, position)
        for segment, end in reversed(spans(segments, step))
        for part, position in enumerate(segment.positions_after(end))
    ]
    found: list[Place | None] = []
    for ancestry in streams:
        related = [place for place in newest_first if place.ancestry[0] == ancestry[0]]
        # A stream that has lost files has other rows, and an older place of it would be out of date.
        latest = [place for place in related if place.segment is related[0].segment]
        usable = [place for place in latest if begins_with(ancestry, place.ancestry) and place not in found]
        found.append(max(usable, key=lambda place: len(place.ancestry), default=None))
    return found


def begins_with(ancestry: StreamHashes, start: StreamHashes) -> bool:
    return ancestry[: len(start)] == start


def _require_a_row(config: Config, seq_len: int, part_tokens: Sequence[int], *, whole: bool) -> None:
    for part, tokens in zip(config.data.parts, part_tokens, strict=True):
        if whole and tokens == 1:
            raise BadInputError(
                f"Every document of {part[0].path} is too long for a row of {seq_len:,} tokens.",
                "Raise train.seq_len. Or set data.packing to stream, which parts answers from their questions.",
            )
        if tokens <= seq_len:
            raise BadInputError(
                f"{part[0].path} gives {tokens:,} training tokens, and one row needs {seq_len + 1:,}.",
                "Add more text, or lower train.seq_len.",
            )


def _start_of(length: LengthChange, segments: Segments, step: int) -> int:
    """Returns the step after which a change of the length schedule starts."""
    if length.after_epochs is None or not segments:
        return length.after_steps or step + 1
    last = segments[-1]
    epochs = Fraction(str(length.after_epochs))
    if last.most_epochs >= length.after_epochs:
        return step
    return first_step_where(lambda later: last.epochs_after(later) >= epochs, step)


def _start_of_point(point: MixturePoint, config: Config, segments: Segments, step: int, epoch_words: int | None) -> int:
    """Returns the step after which a point of the weight schedule applies, or `step` if the run is past it."""
    if point.after_steps:
        return max(step, point.after_steps)
    if point.after_tokens:
        return step_at_tokens(segments, step, point.after_tokens)
    share = Fraction(str(point.after_ratio))
    counts_epochs = config.train.epochs or config.train.words
    # More data or other rows may lower the count of epochs. That must not take the run back before the point.
    if counts_epochs and segments[-1].most_epochs >= float(epochs_at_share(config, segments, epoch_words, share)):
        return step
    return max(step, step_at_share(config, segments, step, epoch_words, share))


def _fresh(
    config: Config,
    manifest: str,
    part_tokens: Sequence[int],
    streams: Sequence[StreamHashes],
    step: int,
    seq_len: int,
    weights: tuple[float, ...],
) -> Segment:
    """Returns a segment in which every part starts at its beginning."""
    skipped_rows = -(-config.data.offset_tokens // seq_len)
    # A stream that lacks the text before the offset is set back by its share of it, and so starts at its first row.
    shares = zip(apportion(skipped_rows, weights), streams, strict=True)
    positions = tuple(-rows if ancestry[0].endswith(PAST_OFFSET) else 0 for rows, ancestry in shares)
    return Segment(
        after_step=step,
        tokens_before=0,
        dataset=manifest,
        seed=config.seed,
        seq_len=seq_len,
        batch_rows=config.train.step_tokens // seq_len,
        weights=weights,
        epoch_rows=tuple((tokens - 1) // seq_len for tokens in part_tokens),
        positions=positions,
        skipped_rows=skipped_rows,
        whole_epochs=bool(config.train.epochs or config.train.words) and len(part_tokens) == 1,
        streams=tuple(streams),
    )


def _alike(one: Segment, other: Segment, names: Sequence[str] = ("dataset", *_FIELDS_THAT_DECIDE_BATCHES)) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in names)


def _joined(segments: Segments, fresh: Segment, rules: Rules) -> Segments:
    """Appends `fresh` to the segments, with each of its parts moved to where that part has got to."""
    if not segments:
        return (fresh,)
    last = segments[-1]
    step = fresh.after_step
    if _alike(last, fresh):
        return segments
    if _alike(last, fresh, _FIELDS_THAT_DECIDE_BATCHES):
        return extended(segments, last.resumed(step).replace(dataset=fresh.dataset))
    most_epochs = max(last.most_epochs, float(last.epochs_after(step)))
    fresh = fresh.replace(tokens_before=last.tokens_after(step), most_epochs=most_epochs)
    found = places(segments, step, fresh.streams)
    if any(found):
        taken_up = [_taken_up(fresh, part, place, rules) for part, place in enumerate(found)]
        orders, positions = zip(*taken_up, strict=True)
        made_up_rows = min(last.made_up_rows * last.seq_len // fresh.seq_len, sum(positions))
        fresh = fresh.replace(orders=orders, positions=positions, skipped_rows=0, made_up_rows=made_up_rows)
    return extended(segments, fresh)


def _taken_up(fresh: Segment, part: int, place: Place | None, rules: Rules) -> tuple[Order, int]:
    """Returns the order, and the position in it, with which a part of `fresh` goes on from `place`."""
    new = fresh.order_of(part)
    if not place:
        return new, 0
    before = place.segment
    position = place.position
    order = before.order_of(place.part)
    key = order.key if before.seed == fresh.seed else new.key
    if before.seq_len != fresh.seq_len and can_recut(place.ancestry, rules):
        return _recut(place, fresh, part, key)
    if before.seq_len != fresh.seq_len:  # The epoch goes on from the same share, so some of its text repeats.
        epoch, row = divmod(position, order.rows)
        if rules >= Rules.V3 and place.ancestry == fresh.streams[part]:
            rows_done = -(-row * new.rows // order.rows)  # Each length has its own share of padding.
        else:
            rows_done = min(new.rows, -(-row * before.seq_len // fresh.seq_len))
        return new.replace(key=key), epoch * new.rows + rows_done
    order, position = order.grown(position, new.rows)
    if before.seed == fresh.seed:
        return order.seen_from(position), position
    return order.reshuffled(position, key), position


def can_recut(ancestry: StreamHashes, rules: Rules) -> bool:
    """Says whether a stream's unseen text can be cut into rows of another length.

    Whole documents are grouped into rows in another way at each length, so theirs cannot.
    """
    return rules >= Rules.V3 and WHOLE not in ancestry[0]


def _recut(place: Place, fresh: Segment, part: int, key: str) -> tuple[Order, int]:
    """Goes on with the unseen text at a new length. Rows that the same amendment adds are mixed into that."""
    before = place.segment
    all_rows = fresh.epoch_rows[part]
    order = before.order_of(place.part)
    rows = all_rows
    if place.ancestry != fresh.streams[part]:
        rows = min(all_rows, -(-order.rows * before.seq_len // fresh.seq_len))
    recut = Recut(
        seq_len=fresh.seq_len,
        earlier_seq_len=before.seq_len,
        earlier_position=place.position,
        earlier_rows_per_block=max(1, shards.BLOCK_TOKENS // before.seq_len),
    )
    order, position = order.cut_anew(key, rows, recut)
    return order.grown(position, all_rows)


def _with_handovers(segments: Segments, lengths: Sequence[LengthChange], with_shifts: Segments) -> Segment:
    """Returns the last segment, which no step has used, with orders that leave long stretches for longer rows.

    `with_shifts` goes on from it with the points of the weight schedule, which decide how far each part gets.
    """
    segment = segments[-1]
    longest = max(length.seq_len for length in lengths)
    if longest <= segment.seq_len:
        return segment
    orders = []
    handover_step = _start_of(lengths[0], segments, segment.after_step)
    for part, position in enumerate(segment_of(with_shifts, handover_step + 1).positions_after(handover_step)):
        order = segment.order_of(part)
        if position % order.rows and can_recut(segment.streams[part], Rules.V3):
            order = order.replace(handover=Handover(position=position, seq_len=segment.seq_len, longer_seq_len=longest))
        orders.append(order)
    return segment.replace(orders=tuple(orders))
