"""Starts a run from a checkpoint: one of another run, or one of another trainer.

Both commands go through runtime/starts/, which is imported late because it loads NumPy, and for an import torch.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..monitoring.events import Subscriber
from ..monitoring.status import Status
from ..runtime.setup.request import Outcome
from .training import Path, run_request


def branch(
    checkpoint: Path,
    new_run: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    anneal: int | None = None,
    subscribers: Sequence[Subscriber] = (),
) -> Status:
    """Copies the checkpoint, and any data that is inside its run, so that the branch needs nothing of its parent.

    `anneal` ends the branch after that many steps, over which the rate falls in a straight line to its floor.
    The same call again finishes a branch that was cut short, and leaves a finished one alone.
    """
    from ..runtime.starts.branches import start_branch

    run_pipeline = partial(run_request, subscribers=subscribers)
    return start_branch(os.fspath(checkpoint), os.fspath(new_run), overrides or {}, anneal, run_pipeline)


def import_checkpoint(
    source: Path,
    config: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
    subscribers: Sequence[Subscriber] = (),
) -> Outcome:
    """Makes the config's run, at the checkpoint's step and with its weights and AdamW state.

    What could not be carried over is in `outcome.status.lineage[0].notes`.
    """
    from ..runtime.starts.imports import start_import

    run_pipeline = partial(run_request, subscribers=subscribers)
    return start_import(os.fspath(source), os.fspath(config), overrides or {}, run_pipeline, trust_code=trust_code)
