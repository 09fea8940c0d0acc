"""Lays out the segments of the steps to come: the stretches of steps with one dataset, row length, batch and mixture.

An amendment, a stage of the length schedule or a skip each starts a new segment. Each part of the mixture must then go
on from where it stood, so that it neither repeats nor misses text. A part is recognized by its stream's ancestry: the
hashes that the stream has had as files were added. A stream that has lost files has other rows, and starts again.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from ...core.config import Config
from ...core.config.recipe import LengthStage
from ...core.errors import BadInputError
from ...core.order.segments import Segment, Segments, StreamHashes, extended, first_step_where, spans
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
) -> Segments:
    """Returns the segments with which `config` goes on after `step`.

    Without `streams`, parts are known by their number. `part_tokens` has the size of each part. Where rows hold whole
    documents, the sizes depend on the row length, and `by_length` has them.
    """
    for length in sorted(config.train.seq_lens, reverse=True):
        _require_a_row(config, length, by_length.get(length, part_tokens), whole=length in by_length)
    streams = streams or numbered_streams(manifest, len(part_tokens))

    def fresh(step: int, seq_len: int) -> Segment:
        return _fresh(config, manifest, by_length.get(seq_len, part_tokens), streams, step, seq_len)

    segments = tuple(segment for segment in segments if segment.after_step <= step)
    stages = list(config.train.seq_len_schedule)
    seq_len = config.train.seq_len
    while stages and _start_of(stages[0], segments, step) <= step:
        seq_len = stages.pop(0).seq_len
    if len(segments) > 1 and segments[-1].after_step == step and not _alike(segments[-1], fresh(step, seq_len)):
        # No step has used the last segment, so undoing its amendment leaves no trace.
        segments = segments[:-1]
        while next_skip(segments[-1], step, skips) == step:
            segments = extended(segments, past_skips(segments[-1], step, skips))

    def joined(segments: Segments, new: Segment) -> Segments:
        result = _joined(segments, new, rules)
        has_new_rows = not segments or segments[-1].seq_len != new.seq_len
        # An offset counts on the order that an earlier run had.
        if has_new_rows and stages and rules >= Rules.V3 and not config.data.offset_tokens:
            return (*result[:-1], _with_handovers(result, stages))
        return result

    segments = joined(segments, fresh(step, seq_len))
    # Add the stages and the skips that are still to come, whichever is due first.
    while True:
        step = max(step, segments[-1].after_step)
        skip_step = next_skip(segments[-1], step, skips)
        if stages:
            stage_step = _start_of(stages[0], segments, step)
            if skip_step is None or stage_step <= skip_step:
                segments = joined(segments, fresh(stage_step, stages.pop(0).seq_len))
                continue
        if skip_step is None:
            return segments
        segments = extended(segments, past_skips(segments[-1], skip_step, skips))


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


def _start_of(stage: LengthStage, segments: Segments, step: int) -> int:
    """Returns the step after which a stage of the length schedule starts."""
    if stage.after_epochs is None or not segments:
        return stage.after_steps or step + 1
    last = segments[-1]
    epochs = Fraction(str(stage.after_epochs))
    if last.most_epochs >= stage.after_epochs:
        return step
    return first_step_where(lambda later: last.epochs_after(later) >= epochs, step)


def _fresh(
    config: Config, manifest: str, part_tokens: Sequence[int], streams: Sequence[StreamHashes], step: int, seq_len: int
) -> Segment:
    """Returns a segment in which every part starts at its beginning."""
    return Segment(
        after_step=step,
        tokens_before=0,
        dataset=manifest,
        seed=config.seed,
        seq_len=seq_len,
        batch_rows=config.train.step_tokens // seq_len,
        weights=config.data.weights,
        epoch_rows=tuple((tokens - 1) // seq_len for tokens in part_tokens),
        positions=(0,) * len(part_tokens),
        skipped_rows=-(-config.data.offset_tokens // seq_len),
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
        fresh = fresh.replace(orders=orders, positions=positions, skipped_rows=0)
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


def _with_handovers(segments: Segments, stages: Sequence[LengthStage]) -> Segment:
    """Returns the last segment, which no step has used, with orders that leave long stretches for longer rows."""
    segment = segments[-1]
    longest = max(stage.seq_len for stage in stages)
    if longest <= segment.seq_len:
        return segment
    orders = []
    handover_step = _start_of(stages[0], segments, segment.after_step)
    for part, position in enumerate(segment.positions_after(handover_step)):
        order = segment.order_of(part)
        if position % order.rows and can_recut(segment.streams[part], Rules.V3):
            order = order.replace(handover=Handover(position=position, seq_len=segment.seq_len, longer_seq_len=longest))
        orders.append(order)
    return segment.replace(orders=tuple(orders))
