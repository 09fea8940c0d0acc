"""The flow that evaluates any checkpoint."""

from ..core.records import Evaluation
from ..tasks.evaluate import evaluate_stored
from .harness import require_absolute, run_flow
from .recording import record_evaluation


@run_flow("evaluate")
def evaluate(checkpoint: str, data: str | None = None, tokens: str | int | None = None) -> Evaluation:
    """Score a checkpoint. The run is only read, so it may be training meanwhile.

    Args:
        checkpoint: RUN for its latest, RUN@1200 or RUN@best. RUN is an absolute path or a bucket's URL.
        data: A file, folder, glob or URL. The default is the run's validation split.
        tokens: At most this many, as in 1M, or "all".
    """
    require_absolute(checkpoint, data)
    evaluation = evaluate_stored(checkpoint, data, tokens)
    record_evaluation(checkpoint, evaluation)
    return evaluation
