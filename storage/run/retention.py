"""Which checkpoints a run keeps."""

from collections.abc import Sequence

from ...core.config import Keep
from .state import Checkpoint


def by_validation_loss(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those that are evaluated, best first."""
    scored = [(kept.evaluation.loss, -kept.step, kept) for kept in checkpoints if kept.evaluation]
    return [kept for *_, kept in sorted(scored, key=lambda score: score[:2])]


def retained(checkpoints: Sequence[Checkpoint], keep: Keep) -> tuple[Checkpoint, ...]:
    chosen = {kept.id for kept in (*checkpoints[-keep.last :], *by_validation_loss(checkpoints)[: keep.best])}
    return tuple(
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.id in chosen
        or checkpoint.awaits_evaluation  # it may turn out to be the best
        or checkpoint.step in keep.milestones
        or (keep.every_steps and checkpoint.step % keep.every_steps == 0)
    )
