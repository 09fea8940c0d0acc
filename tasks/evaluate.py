"""Stage 6: scores a checkpoint on the validation split, and records the result."""

import logging
import time

from ..core.records import Evaluation
from ..storage.run.state import Checkpoint
from .session.session import Session
from .stage import stage
from .tracking.events import Evaluated

log = logging.getLogger(__name__)


@stage("evaluate", "evaluate {checkpoint.step}")
def evaluate(session: Session, checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with its evaluation, or unchanged if there was no time for one."""
    session.load(checkpoint)
    started = time.monotonic()
    if (evaluation := session.evaluate()) is None:
        log.info("Step %d will be evaluated later.", checkpoint.step)
        return checkpoint
    checkpoint = checkpoint.replace(evaluation=evaluation, validation_text=session.plan.validation_text)
    kept = tuple(checkpoint if each.id == checkpoint.id else each for each in session.state.checkpoints)
    state, seconds = session.state.replace(checkpoints=kept), time.monotonic() - started
    session.record("evaluation", state, checkpoint=checkpoint, evaluation=seconds)
    session.publish(Evaluated(checkpoint))
    return checkpoint


@stage("evaluate", "evaluate {checkpoint}")
def evaluate_stored(checkpoint: str, data: str | None, tokens: int | str | None) -> Evaluation:
    """Scores a checkpoint of a run that this flow does not hold."""
    from . import inference  # imports torch

    evaluation = inference.evaluate(checkpoint, data, tokens)
    log.info("%s has loss %.4f on %s tokens.", checkpoint, evaluation.loss, f"{evaluation.tokens:,}")
    return evaluation
