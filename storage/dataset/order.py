"""Which rows each step trains on: a pure function of the step and a short list of segments."""

import math
from collections.abc import Sequence
from fractions import Fraction

from ...core.config import Config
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

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + (step - self.after_step) * self.batch_rows * self.seq_len

    def positions_after(self, step: int) -> tuple[int, ...]:
        rows = self.skipped_rows + (step - self.after_step) * self.batch_rows
        return tuple(map(sum, zip(self.positions, apportion(rows, self.weights), strict=True)))

    def epochs_after(self, step: int) -> float:
        return sum(self.positions_after(step)) / sum(self.epoch_rows)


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


def continued(segments: Segments, step: int, config: Config, manifest: str, part_tokens: Sequence[int]) -> Segments:
    """The segments with which `config` goes on after `step`. A new dataset is read from its start."""
    seq_len = config.train.seq_len
    epoch_rows = tuple((tokens - 1) // seq_len for tokens in part_tokens)
    for part, tokens in zip(config.data.parts, part_tokens, strict=True):
        if tokens <= seq_len:
            raise BadInputError(
                f"{part[0].path} gives {tokens:,} training tokens, and one row needs {seq_len + 1:,}.",
                "Add more text, or lower train.seq_len.",
            )
    fresh = Segment(
        after_step=step,
        tokens_before=0,
        dataset=manifest,
        seed=config.seed,
        seq_len=seq_len,
        batch_rows=config.train.batch_rows,
        weights=config.data.weights,
        epoch_rows=epoch_rows,
        positions=(0,) * len(epoch_rows),
        skipped_rows=-(-config.data.offset_tokens // seq_len),
    )
    if not segments:
        return (fresh,)
    last = segments[-1]
    same = ("dataset", "seed", "seq_len", "batch_rows", "weights")
    if all(getattr(last, name) == getattr(fresh, name) for name in same):
        return segments
    fresh = fresh.replace(tokens_before=last.tokens_after(step))
    if last.dataset == manifest:
        taken = zip(last.positions_after(step), last.epoch_rows, epoch_rows, strict=True)
        positions = tuple(_same_place(*part, last.seq_len, seq_len) for part in taken)
        fresh = fresh.replace(positions=positions, skipped_rows=0)
    return _extended(segments, fresh)


def skipping(segments: Segments, step: int, batches: int) -> Segments:
    """The segments with the `batches` that come after `step` passed over."""
    last = segments[-1]
    skipped = last.skipped_rows + (step - last.after_step + batches) * last.batch_rows
    return _extended(
        segments, last.replace(after_step=step, tokens_before=last.tokens_after(step), skipped_rows=skipped)
    )


def _extended(segments: Segments, segment: Segment) -> Segments:
    return (*(earlier for earlier in segments if earlier.after_step < segment.after_step), segment)


def _same_place(position: int, old_rows: int, new_rows: int, old_length: int, new_length: int) -> int:
    epoch, row = divmod(position, old_rows)
    return epoch * new_rows + min(new_rows, -(-row * old_length // new_length))


def total_steps(config: Config, segments: Segments) -> int:
    train, last = config.train, segments[-1]
    if train.steps is not None:
        return train.steps
    if train.tokens is not None:
        return last.after_step + -(-(train.tokens - last.tokens_before) // train.batch_tokens)
    rows = Fraction(str(train.epochs)) * sum(last.epoch_rows) - sum(last.positions_after(last.after_step))
    rows += -(-config.data.offset_tokens // last.seq_len)
    return last.after_step + math.ceil(rows / last.batch_rows)
