"""Which checkpoints a run keeps."""

from collections.abc import Sequence

from ...core.config import Keep
from ..dataset.order import Segments, segment_of
from .state import Checkpoint


def rankings(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """The evaluated checkpoints, best first, in a list for each validation text. The newest text comes first."""
    by_text: dict[str | None, list[tuple[float, int, Checkpoint]]] = {}
    text = None
    for checkpoint in reversed(checkpoints):
        if checkpoint.evaluation:
            text = checkpoint.validation_text or text  # format 1 did not record it
            by_text.setdefault(text, []).append((checkpoint.evaluation.loss, -checkpoint.step, checkpoint))
    return [[score[2] for score in sorted(scores, key=lambda score: score[:2])] for scores in by_text.values()]


def milestones_passed(keep: Keep, segments: Segments, step: int) -> int:
    """Counts the milestones in tokens and epochs that `step` has passed. A step is kept when this grows."""
    if not segments or not (keep.token_milestones or keep.epochs) or step < segments[0].after_step:
        return 0
    segment = segment_of(segments, step)
    by_tokens = sum(segment.tokens_after(step) >= tokens for tokens in keep.token_milestones)
    return by_tokens + keep.epochs * int(segment.epochs_after(step))


def retained(checkpoints: Sequence[Checkpoint], keep: Keep, segments: Segments = ()) -> tuple[Checkpoint, ...]:
    best = [kept for ranking in rankings(checkpoints) for kept in ranking[: keep.best]]
    chosen = {kept.id for kept in (*checkpoints[-keep.last :], *best)}
    return tuple(
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.id in chosen
        or checkpoint.awaits_evaluation  # it may turn out to be the best
        or (checkpoint.finished and keep.finished)
        or checkpoint.step in keep.milestones
        or milestones_passed(keep, segments, checkpoint.step) > milestones_passed(keep, segments, checkpoint.step - 1)
        or (keep.every_steps and checkpoint.step % keep.every_steps == 0)
    )
