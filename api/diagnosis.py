"""Finds a run's worst steps, and the text or the setting behind one of them.

It needs only the store, and does not claim the run. Listing the steps loads no model. Diagnosing one loads a checkpoint
into this process, as `evaluate` does.
"""

import os
from collections.abc import Mapping
from typing import Any

from ..core.errors import BadInputError
from ..runtime.diagnosis.results import StepDiagnosis, WorstSteps
from ..runtime.setup.target import run_of
from .training import Path

_WORST_STEPS = 10
_WORST_ROWS = 5


def diagnose(
    run: Path,
    step: int | None = None,
    *,
    top: int | None = None,
    history: int | None = None,
    checkpoint: int | None = None,
    hardware: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> WorstSteps | StepDiagnosis:
    """Lists the `top` worst steps. With `step`, gives its `top` hardest rows, its files, its cause and the remedies.

    A step that a recovery abandoned is shown with the batch that it had then. `history` chooses another, and 0 is the
    one that the run has kept. `checkpoint` is the step of the weights that score the rows.
    """
    if top is not None and top < 1:
        raise BadInputError(f"Cannot show the top {top}.", "Give 1 or more.")
    if step is None and (history is not None or checkpoint is not None):
        raise BadInputError("--history and --checkpoint are for one step.", "Run: milepost diagnose RUN STEP")
    from ..runtime.diagnosis.steps import diagnose_step, worst_steps

    store = run_of(os.fspath(run))
    if step is None:
        return worst_steps(store, top or _WORST_STEPS)
    return diagnose_step(
        store,
        step,
        top=top or _WORST_ROWS,
        history_number=history,
        checkpoint_step=checkpoint,
        hardware=hardware,
        trust_code=trust_code,
    )
