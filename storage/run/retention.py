"""Which checkpoints a run keeps, and which of them is the best."""

import math
from collections.abc import Sequence

from ...core.config import Keep
from ..dataset.order import Segments, segment_of
from .state import Checkpoint, RunState

MOST_AWAITING_EVALUATION = 5
"""Any checkpoint that is not evaluated may turn out to be the best, but time limits can put that off for good."""


def rankings(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """The evaluated checkpoints, best first, in a list for each validation text. The newest text comes first."""
    by_text: dict[str | None, list[tuple[float, int, Checkpoint]]] = {}
    text = None
    for checkpoint in reversed(checkpoints):
        if checkpoint.evaluation:
            text = checkpoint.validation_text or text  # format 1 did not record it
            by_text.setdefault(text, []).append((checkpoint.evaluation.loss, -checkpoint.step, checkpoint))
    return [[score[2] for score in sorted(scores, key=lambda score: score[:2])] for scores in by_text.values()]


def clear_difference(tokens: int) -> float:
    """Two validation losses on this many tokens differ by more than noise if they are this far apart."""
    return 0.04 + 4 / math.sqrt(max(1, tokens))


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((ranking[0] for ranking in rankings(checkpoints)), None)


def last_is_clearly_worse(checkpoints: Sequence[Checkpoint]) -> bool:
    """Compares the newest checkpoint that is evaluated with the best on the same text."""
    last = next((kept.evaluation for kept in reversed(checkpoints) if kept.evaluation), None)
    best = best_of(checkpoints)
    if not (last and best and best.evaluation):
        return False
    return last.loss > best.evaluation.loss + clear_difference(last.tokens)


def milestones_passed(keep: Keep, segments: Segments, step: int) -> int:
    """Counts the milestones in tokens and epochs that `step` has passed. A step is kept when this grows."""
    if not segments or not (keep.token_milestones or keep.epochs) or step < segments[0].after_step:
        return 0
    segment = segment_of(segments, step)
    by_tokens = sum(segment.tokens_after(step) >= tokens for tokens in keep.token_milestones)
    return by_tokens + keep.epochs * int(segment.epochs_after(step))


def retained(
    checkpoints: Sequence[Checkpoint], keep: Keep, segments: Segments = (), last_healthy: Checkpoint | None = None
) -> tuple[Checkpoint, ...]:
    best = [kept for ranking in rankings(checkpoints) for kept in ranking[: keep.best]]
    awaiting = _thinned([kept for kept in checkpoints if kept.awaits_evaluation])
    chosen = {kept.id for kept in (*checkpoints[-keep.last :], *best, *awaiting, last_healthy) if kept}
    return tuple(
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.id in chosen
        or (checkpoint.finished and keep.finished)
        or checkpoint.step in keep.milestones
        or milestones_passed(keep, segments, checkpoint.step) > milestones_passed(keep, segments, checkpoint.step - 1)
        or (keep.every_steps and checkpoint.step % keep.every_steps == 0)
    )


def retained_in(state: RunState) -> tuple[Checkpoint, ...]:
    return retained(state.checkpoints, state.config.keep, state.plan.segments if state.plan else (), state.last_healthy)


def _thinned(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those that stay are spread over the run, since the best may be anywhere in it."""
    while len(checkpoints) > MOST_AWAITING_EVALUATION:
        gaps = [after.step - before.step for before, after in zip(checkpoints, checkpoints[2:], strict=False)]
        del checkpoints[1 + gaps.index(min(gaps))]
    return checkpoints
