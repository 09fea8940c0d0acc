"""Which rows each step trains on: a pure function of the step and a short list of segments."""

import bisect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from ...core.config import Config
from ...core.config.recipe import LengthStage
from ...core.errors import BadInputError
from ...core.records import Record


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
    """For each part of the mixture, the rows in one epoch."""
    positions: tuple[int, ...]
    """For each part, the rows that were taken before this segment."""
    skipped_rows: int = 0
    """Rows of the mixture that are passed over at its start."""
    whole_epochs: bool = False
    """Each epoch ends with a step, whose batch may be short. Only for a dataset of one part."""

    def rows_after(self, step: int) -> int:
        """Trained on in this segment."""
        steps = step - self.after_step
        if not self.whole_epochs:
            return steps * self.batch_rows
        (epoch_rows,) = self.epoch_rows
        left = epoch_rows - (self.positions[0] + self.skipped_rows) % epoch_rows
        if steps * self.batch_rows < left:
            return steps * self.batch_rows
        epochs, steps = divmod(steps - math.ceil(left / self.batch_rows), math.ceil(epoch_rows / self.batch_rows))
        return left + epochs * epoch_rows + steps * self.batch_rows

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + self.rows_after(step) * self.seq_len

    def positions_after(self, step: int) -> tuple[int, ...]:
        taken = apportion(self.skipped_rows + self.rows_after(step), self.weights)
        return tuple(map(sum, zip(self.positions, taken, strict=True)))

    def epochs_after(self, step: int) -> Fraction:
        return Fraction(sum(self.positions_after(step)), sum(self.epoch_rows))


Segments = tuple[Segment, ...]


def apportion(rows: int, weights: Sequence[float]) -> list[int]:
    """Divides the first `rows` rows among the parts. No count ever falls as `rows` grows.

    The parts are halved again and again, so each count is within log2(parts) / 2 rows, rounded up, of exact.
    """
    if len(weights) == 1:
        return [rows]
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = sum(map(Fraction, left)) / sum(map(Fraction, weights))
    to_left = math.floor(rows * share + Fraction(1, 2))
    return apportion(to_left, left) + apportion(rows - to_left, right)


def segment_of(segments: Segments, step: int) -> Segment:
    return next((segment for segment in reversed(segments) if segment.after_step < step), segments[0])


def first_step_with(reached: Callable[[int], bool], after: int, last: int = 1 << 48) -> int:
    """The first step from `after` on at which something that only grows has been reached, else `last`."""
    return after + bisect.bisect_left(range(after, last), True, key=reached)


def tokens_after(segments: Segments, step: int) -> int:
    return segment_of(segments, step).tokens_after(step)


def epochs_after(segments: Segments, step: int) -> Fraction:
    """Of the dataset that the steps after `step` use."""
    return segment_of(segments, step + 1).epochs_after(step)


def continued(segments: Segments, step: int, config: Config, manifest: str, part_tokens: Sequence[int]) -> Segments:
    """The segments with which `config` goes on after `step`. A new dataset is read from its start."""
    longest = max(config.train.seq_lens)
    for part, tokens in zip(config.data.parts, part_tokens, strict=True):
        if tokens <= longest:
            raise BadInputError(
                f"{part[0].path} gives {tokens:,} training tokens, and one row needs {longest + 1:,}.",
                "Add more text, or lower train.seq_len.",
            )

    def joined(segments: Segments, step: int, seq_len: int) -> Segments:
        return _joined(segments, _fresh(config, manifest, part_tokens, step, seq_len))

    def start_of(stage: LengthStage, segments: Segments) -> int:
        if stage.after_steps or not segments:
            return stage.after_steps or step + 1
        return first_step_with(lambda later: epochs_after(segments, later) >= Fraction(str(stage.after_epochs)), step)

    segments = tuple(segment for segment in segments if segment.after_step <= step)
    stages = config.train.seq_len_schedule
    begun = [stage for stage in stages if start_of(stage, segments) <= step]
    segments = joined(segments, step, begun[-1].seq_len if begun else config.train.seq_len)
    for stage in stages[len(begun) :]:
        segments = joined(segments, start_of(stage, segments), stage.seq_len)
    return segments


def _fresh(config: Config, manifest: str, part_tokens: Sequence[int], step: int, seq_len: int) -> Segment:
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
    )


def _joined(segments: Segments, fresh: Segment) -> Segments:
    """Has `fresh` take up where the last segment has got to."""
    if not segments:
        return (fresh,)
    last, step = segments[-1], fresh.after_step
    same = ("dataset", "seed", "seq_len", "batch_rows", "weights", "whole_epochs")
    if all(getattr(last, name) == getattr(fresh, name) for name in same):
        return segments
    fresh = fresh.replace(tokens_before=last.tokens_after(step))
    if last.dataset == fresh.dataset:
        taken = zip(last.positions_after(step), last.epoch_rows, fresh.epoch_rows, strict=True)
        positions = tuple(_same_place(*part, last.seq_len, fresh.seq_len) for part in taken)
        fresh = fresh.replace(positions=positions, skipped_rows=0)
    return _extended(segments, fresh)


def skipping(segments: Segments, step: int, batches: int) -> Segments:
    """The segments with the `batches` that come after `step` passed over. `continued` plans the rest anew."""
    last = segment_of(segments, step + 1)
    skipped = last.skipped_rows + last.rows_after(step + batches)
    return _extended(
        segments, last.replace(after_step=step, tokens_before=last.tokens_after(step), skipped_rows=skipped)
    )


def _extended(segments: Segments, segment: Segment) -> Segments:
    return (*(earlier for earlier in segments if earlier.after_step < segment.after_step), segment)


def _same_place(position: int, old_rows: int, new_rows: int, old_length: int, new_length: int) -> int:
    epoch, row = divmod(position, old_rows)
    return epoch * new_rows + min(new_rows, -(-row * old_length // new_length))


def total_steps(config: Config, segments: Segments, step: int, epoch_words: int | None) -> int:
    """For a run that is at `step`."""
    train = config.train
    if train.steps is not None:
        return train.steps
    if (tokens := train.tokens) is not None:
        return first_step_with(lambda later: tokens_after(segments, later) >= tokens, step)
    if train.words is None:
        epochs = Fraction(str(train.epochs))
    elif epoch_words:
        epochs = Fraction(train.words, epoch_words)
    else:
        raise BadInputError("train.words needs a corpus of text to count them in.", "Give train.tokens instead.")
    first = segments[0]
    epochs += Fraction(-(-config.data.offset_tokens // first.seq_len), sum(first.epoch_rows))
    return first_step_with(lambda later: epochs_after(segments, later) >= epochs, step)
