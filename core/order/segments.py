"""Which rows each step trains on: a pure function of the step and a short list of segments.

A segment is a stretch of steps with the same settings. Its batches are divided among the parts of the mixture by their
weights. A part's position is the number of rows that have been taken from it, counted on through the epochs, and its
`Order` turns a position into a row. All arithmetic is exact, so that every machine finds the same rows.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from ..config import Config
from ..errors import BadInputError
from ..records import Record
from .shuffle import Order

StreamHashes = tuple[str, ...]
"""The identities that a stream of tokens has had as files were added to it, and last its present one."""

PAST_OFFSET = " past the offset"
"""This ends the identities of a stream that lacks what `data.offset_tokens` passes over, and so skips no rows."""

NEVER = 1 << 48
"""A step that no run reaches."""


class Segment(Record):
    """A stretch of steps with one dataset, row length, batch and mixture."""

    after_step: int
    """It starts with the step after this one."""
    tokens_before: int
    dataset: str
    """The path of its manifest."""
    seed: int
    seq_len: int
    batch_rows: int
    weights: tuple[float, ...]
    epoch_rows: tuple[int, ...]
    """Each part of the mixture has this many rows in one epoch."""
    positions: tuple[int, ...]
    """For each part, the rows that were taken before this segment, besides its share of `skipped_rows`."""
    skipped_rows: int = 0
    """Rows of the mixture that are passed over at its start."""
    made_up_rows: int = 0
    """Recoveries have skipped this many rows so far. They do not count towards epochs, so the run keeps its length."""
    whole_epochs: bool = False
    """Each epoch ends with a step, whose batch may be short. Only for a dataset of one part."""
    streams: tuple[StreamHashes, ...] = ()
    """The hashes by which each part is recognized in another dataset. Format 1 did not record them."""
    orders: tuple[Order, ...] = ()
    """This is empty where each part is shuffled by the seed and its own number."""
    most_epochs: float = 0.0
    """The most epochs that the run had reached before, since adding data lowers the count."""

    def order_of(self, part: int) -> Order:
        if self.orders:
            return self.orders[part]
        return Order(key=f"{self.seed}/{part}", rows=self.epoch_rows[part])

    def resumed(self, step: int) -> "Segment":
        """The same batches, as a segment that starts after `step`."""
        skipped = self.skipped_rows + self.rows_after(step)
        return self.replace(after_step=step, tokens_before=self.tokens_after(step), skipped_rows=skipped)

    def rows_after(self, step: int) -> int:
        """Counts the rows that this segment has trained on by then."""
        steps = step - self.after_step
        if not self.whole_epochs:
            return steps * self.batch_rows
        (epoch_rows,) = self.epoch_rows
        left = epoch_rows - (self.positions[0] + self.skipped_rows) % epoch_rows
        if steps * self.batch_rows < left:
            return steps * self.batch_rows
        steps_in_first_epoch = math.ceil(left / self.batch_rows)
        steps_per_epoch = math.ceil(epoch_rows / self.batch_rows)
        epochs, steps = divmod(steps - steps_in_first_epoch, steps_per_epoch)
        return left + epochs * epoch_rows + steps * self.batch_rows

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + self.rows_after(step) * self.seq_len

    def positions_after(self, step: int) -> tuple[int, ...]:
        taken = apportion(self.skipped_rows + self.rows_after(step), self.weights)
        return tuple(before + rows for before, rows in zip(self.positions, taken, strict=True))

    def epochs_after(self, step: int) -> Fraction:
        return Fraction(sum(self.positions_after(step)) - self.made_up_rows, sum(self.epoch_rows))


Segments = tuple[Segment, ...]


def apportion(rows: int, weights: Sequence[float]) -> list[int]:
    """Divides the first `rows` rows among the parts. No count ever falls as `rows` grows.

    The parts are halved again and again, so each count is within log2(parts) / 2 rows, rounded up, of exact.
    """
    if len(weights) == 1 or rows == 0:  # Parts whose weights are all 0 get no rows, and have no shares to work out.
        return [rows] * len(weights)
    middle = len(weights) // 2
    left = weights[:middle]
    right = weights[middle:]
    share = sum(map(Fraction, left)) / sum(map(Fraction, weights))
    to_left = math.floor(rows * share + Fraction(1, 2))
    return apportion(to_left, left) + apportion(rows - to_left, right)


def segment_of(segments: Segments, step: int) -> Segment:
    for segment in reversed(segments):
        if segment.after_step < step:
            return segment
    return segments[0]


def first_step_where(reached: Callable[[int], bool], after: int, last: int = NEVER) -> int:
    """Returns the first step from `after` on at which `reached` is true, else `last`. It must stay true from there."""
    return after + bisect.bisect_left(range(after, last), True, key=reached)


def tokens_after(segments: Segments, step: int) -> int:
    return segment_of(segments, step).tokens_after(step)


def epochs_after(segments: Segments, step: int) -> Fraction:
    """Counts epochs of the dataset that the steps after `step` use."""
    return segment_of(segments, step + 1).epochs_after(step)


def extended(segments: Segments, segment: Segment) -> Segments:
    """Appends `segment`, in place of those that start at the same step or later."""
    return (*(earlier for earlier in segments if earlier.after_step < segment.after_step), segment)


def spans(segments: Segments, last_step: int) -> list[tuple[Segment, int]]:
    """Each segment with the step that it ends on."""
    ends = [later.after_step for later in segments[1:]] + [last_step]
    return list(zip(segments, ends, strict=True))


def total_steps(config: Config, segments: Segments, step: int, epoch_words: int | None) -> int:
    """Returns the step on which a run ends that is now at `step`."""
    return step_at_share(config, segments, step, epoch_words, Fraction(1))


def step_at_share(config: Config, segments: Segments, step: int, epoch_words: int | None, share: Fraction) -> int:
    """Returns the step by which that share of the run is done. It is at most `step` if the run is past that."""
    train = config.train
    if train.steps is not None:
        return math.ceil(share * train.steps)
    if train.tokens is not None:
        return step_at_tokens(segments, step, share * train.tokens)
    epochs = epochs_at_share(config, segments, epoch_words, share)
    return first_step_where(lambda later: epochs_after(segments, later) >= epochs, step)


def step_at_tokens(segments: Segments, step: int, tokens: Fraction | int) -> int:
    return first_step_where(lambda later: tokens_after(segments, later) >= tokens, step)


def epochs_at_share(config: Config, segments: Segments, epoch_words: int | None, share: Fraction) -> Fraction:
    """For a run that is counted in epochs or words, returns what `epochs_after` comes to at that share of it."""
    train = config.train
    if train.words is None:
        epochs = Fraction(str(train.epochs))
    elif epoch_words:
        epochs = Fraction(train.words, epoch_words)
    else:
        raise BadInputError("train.words needs a corpus of text to count them in.", "Give train.tokens instead.")
    first = segments[0]
    offset_rows = -(-config.data.offset_tokens // first.seq_len)
    return share * epochs + Fraction(offset_rows, sum(first.epoch_rows))
