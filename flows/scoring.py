"""The flow that evaluates any checkpoint."""

from ..core.records import Evaluation
from ..tasks.evaluate import evaluate_stored
from .harness import logging_to_prefect, run_flow


@run_flow("evaluate")
def evaluate(checkpoint: str, data: str | None = None, tokens: str | int | None = None) -> Evaluation:
    """Score a checkpoint. The run is only read, so it may be training meanwhile.

    Args:
        checkpoint: RUN for its latest, RUN@1200 or RUN@best.
        data: A file, folder, glob or URL. The default is the run's validation split.
        tokens: At most this many, as in 1M, or "all".
    """
    with logging_to_prefect():
        return evaluate_stored(checkpoint, data, tokens)
