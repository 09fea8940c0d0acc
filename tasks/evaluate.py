"""Stage 6: scores a checkpoint on the validation split, and records the result."""

import logging
import time
from typing import Any

from ..core.records import Evaluation, TaskEvaluation, shown_tasks
from ..storage.run.state import Checkpoint
from .session.loop import Snapshot
from .session.session import Session
from .stage import stage

log = logging.getLogger(__name__)


@stage("evaluate", "evaluate {checkpoint.step}")
def evaluate(session: Session, checkpoint: Checkpoint | Snapshot) -> Evaluation | None:
    """Returns None if there was no time for it."""
    session.load(checkpoint)
    started = time.monotonic()
    if evaluation := session.evaluate(checkpoint.step):
        session.record_evaluation(checkpoint.id, evaluation, time.monotonic() - started)
    else:
        log.info("Step %d will be evaluated later.", checkpoint.step)
    return evaluation


@stage("evaluate", "evaluate {checkpoint}")
def evaluate_stored(
    checkpoint: str, data: str | None, tokens: int | str | None, tasks: dict[str, Any]
) -> Evaluation | TaskEvaluation:
    """Scores a checkpoint of a run that this flow does not hold."""
    from . import inference  # imports torch

    evaluation = inference.evaluate(checkpoint, tasks, data, tokens)
    if isinstance(evaluation, Evaluation):
        log.info("%s has loss %.4f on %s tokens.", checkpoint, evaluation.loss, f"{evaluation.tokens:,}")
    for metric, score in shown_tasks(evaluation.tasks).items():
        log.info("%s has %s %s.", checkpoint, metric, score)
    return evaluation
