"""Stage 6: scores a checkpoint on the validation split, and records the result."""

import logging
import time

from ..core.records import Evaluation
from ..storage.run.state import Checkpoint
from .session.loop import load
from .session.session import Job
from .stage import stage
from .tracking.events import Evaluated
from .trainer.protocol import Evaluate

log = logging.getLogger(__name__)


@stage("evaluate", "evaluate {checkpoint.step}")
def evaluate(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    load(job, checkpoint)
    started, trained = time.monotonic(), job.state.trained
    # Under a time limit, evaluation may not crowd out training.
    evaluation = job.trainer.ask(Evaluate(job.stop.seconds_left() * (1 if trained else 0.5)))
    job.require_claim()
    if evaluation is None:
        log.info("Step %d will be evaluated later.", checkpoint.step)
        job.evaluations_put_off = True
        job.stop.out_of_time |= trained
        return checkpoint
    checkpoint = checkpoint.replace(evaluation=evaluation, validation_text=job.plan.validation_text)
    state = job.booked(evaluation=time.monotonic() - started)
    kept = tuple(checkpoint if each.id == checkpoint.id else each for each in state.checkpoints)
    job.writer.append("evaluation", state.replace(checkpoints=kept), checkpoint=checkpoint)
    job.publish(Evaluated(checkpoint))
    job.writer.sweep()
    return checkpoint


@stage("evaluate", "evaluate {checkpoint}")
def evaluate_stored(checkpoint: str, data: str | None, tokens: int | str | None) -> Evaluation:
    """Scores a checkpoint of a run that this flow does not hold."""
    from . import inference  # imports torch

    evaluation = inference.evaluate(checkpoint, data, tokens)
    log.info("%s has loss %.4f on %s tokens.", checkpoint, evaluation.loss, f"{evaluation.tokens:,}")
    return evaluation
