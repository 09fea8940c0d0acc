"""Decides which checkpoints a run keeps, and which of them is the best.

A checkpoint stays if any rule of `keep` wants it, if it is the last healthy one, if a recovery may need it, or if it
still awaits its evaluation. These are pure functions, and ledger.py deletes the rest. Losses on different validation
texts cannot be compared, so each text has a best checkpoint of its own.
"""

import math
from collections.abc import Sequence

from ...core.config import Keep
from ...core.order.segments import Segments, segment_of
from .state import Checkpoint, RunState

MOST_AWAITING_EVALUATION = 5
"""Any checkpoint that is not evaluated may turn out to be the best. But time limits can put evaluation off for good."""

# The noise in a validation loss, in nats, has two parts. One is from checkpoint to checkpoint. The other comes from the
# size of the validation text, and falls with the square root of its tokens.
_CHECKPOINT_NOISE = 0.04
_TOKEN_NOISE = 4


def rankings(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """Ranks the evaluated checkpoints, best first, in one list for each validation text. The newest text is first."""
    by_text: dict[str | None, list[Checkpoint]] = {}
    text = None
    for checkpoint in reversed(checkpoints):
        if checkpoint.evaluation:
            text = checkpoint.validation_text or text  # Where it is unknown, assume that of the next one.
            by_text.setdefault(text, []).append(checkpoint)
    return [sorted(evaluated, key=_lowest_loss_then_latest) for evaluated in by_text.values()]


def _lowest_loss_then_latest(checkpoint: Checkpoint) -> tuple[float, int]:
    assert checkpoint.evaluation
    return checkpoint.evaluation.loss, -checkpoint.step


def validation_noise_margin(tokens: int) -> float:
    """Returns how far apart two validation losses on this many tokens must be to differ by more than noise."""
    return _CHECKPOINT_NOISE + _TOKEN_NOISE / math.sqrt(max(1, tokens))


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Returns the best checkpoint on the newest validation text, or None if none is evaluated."""
    ranked = rankings(checkpoints)
    return ranked[0][0] if ranked else None


def last_is_clearly_worse(checkpoints: Sequence[Checkpoint]) -> bool:
    """Compares the newest checkpoint that is evaluated with the best on the same text."""
    last = next((kept.evaluation for kept in reversed(checkpoints) if kept.evaluation), None)
    best = best_of(checkpoints)
    if not (last and best and best.evaluation):
        return False
    return last.loss > best.evaluation.loss + validation_noise_margin(last.tokens)


def milestones_passed(keep: Keep, segments: Segments, step: int) -> int:
    """Counts the milestones in tokens and epochs that `step` has passed. A step is kept when this grows."""
    if not segments or not (keep.token_milestones or keep.epochs) or step < segments[0].after_step:
        return 0
    segment = segment_of(segments, step)
    tokens = segment.tokens_after(step)
    passed = len([milestone for milestone in keep.token_milestones if tokens >= milestone])
    if keep.epochs:
        passed += int(segment.epochs_after(step))
    return passed


def retained(
    checkpoints: Sequence[Checkpoint], keep: Keep, segments: Segments = (), last_healthy: Checkpoint | None = None
) -> tuple[Checkpoint, ...]:
    """Returns those of `checkpoints` that stay, in the same order."""
    chosen = list(checkpoints[-keep.last :])
    for ranking in rankings(checkpoints):
        chosen += ranking[: keep.best]
    chosen += _thinned([checkpoint for checkpoint in checkpoints if checkpoint.awaits_evaluation])
    if last_healthy:
        chosen.append(last_healthy)
    chosen += [checkpoint for checkpoint in checkpoints if _is_milestone(checkpoint, keep, segments)]
    chosen_ids = {checkpoint.id for checkpoint in chosen}
    return tuple(checkpoint for checkpoint in checkpoints if checkpoint.id in chosen_ids)


def _is_milestone(checkpoint: Checkpoint, keep: Keep, segments: Segments) -> bool:
    """Says whether a checkpoint is kept for its own sake, whatever comes after it."""
    step = checkpoint.step
    if checkpoint.finished and keep.finished:
        return True
    if step in keep.milestones:
        return True
    if keep.every_steps and step % keep.every_steps == 0:
        return True
    return milestones_passed(keep, segments, step) > milestones_passed(keep, segments, step - 1)


def retained_in(state: RunState) -> tuple[Checkpoint, ...]:
    segments = state.plan.segments if state.plan else ()
    kept = retained(state.checkpoints, state.config.keep, segments, state.last_healthy) + _for_a_recovery(state)
    return tuple(checkpoint for checkpoint in state.checkpoints if checkpoint in kept)


def _for_a_recovery(state: RunState) -> tuple[Checkpoint, ...]:
    """Returns each checkpoint that a recovery may load, and the next, which takes its place as the run trains on."""
    if state.config.train.on_divergence != "recover" or not state.vitals:
        return ()
    kept: tuple[Checkpoint, ...] = ()
    for step in (state.return_step(state.vitals), state.warmup_return_step(state.vitals)):
        usable = len([checkpoint for checkpoint in state.checkpoints if checkpoint.step <= step])
        kept += state.checkpoints[max(0, usable - 1) : usable + 1]
    return kept


def _thinned(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Drops checkpoints down to the limit. Those that stay are spread over the run, since the best may be anywhere."""
    while len(checkpoints) > MOST_AWAITING_EVALUATION:
        # Drop the one that leaves the smallest gap. The first and the last always stay.
        inner = range(1, len(checkpoints) - 1)
        crowded = min(inner, key=lambda index: checkpoints[index + 1].step - checkpoints[index - 1].step)
        del checkpoints[crowded]
    return checkpoints
