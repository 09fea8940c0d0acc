"""Which checkpoints a run keeps."""

from collections.abc import Sequence

from ...core.config import Keep
from ..dataset.order import Segments, segment_of
from .state import Checkpoint


def by_validation_loss(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those that are evaluated, best first."""
    scored = [(kept.evaluation.loss, -kept.step, kept) for kept in checkpoints if kept.evaluation]
    return [kept for *_, kept in sorted(scored, key=lambda score: score[:2])]


def milestones_passed(keep: Keep, segments: Segments, step: int) -> int:
    """Of those counted in tokens and epochs. A step is kept when this grows."""
    if not segments or not (keep.token_milestones or keep.epochs) or step < segments[0].after_step:
        return 0
    segment = segment_of(segments, step)
    by_tokens = sum(segment.tokens_after(step) >= tokens for tokens in keep.token_milestones)
    return by_tokens + keep.epochs * int(segment.epochs_after(step))


def retained(checkpoints: Sequence[Checkpoint], keep: Keep, segments: Segments = ()) -> tuple[Checkpoint, ...]:
    chosen = {kept.id for kept in (*checkpoints[-keep.last :], *by_validation_loss(checkpoints)[: keep.best])}
    return tuple(
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.id in chosen
        or checkpoint.awaits_evaluation  # it may turn out to be the best
        or checkpoint.step in keep.milestones
        or milestones_passed(keep, segments, checkpoint.step) > milestones_passed(keep, segments, checkpoint.step - 1)
        or (keep.every_steps and checkpoint.step % keep.every_steps == 0)
    )
