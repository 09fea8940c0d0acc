"""Says what a bucket will bill for the checkpoints that a run deletes.

A run writes a checkpoint for each chunk, and deletes nearly all of them. A bucket with soft delete or versioning keeps
those, out of sight of `status` and `prune`, and they can come to hundreds of times the size of the run.
"""

import logging
import math
from collections.abc import Callable

from ..core.units import format_bytes
from ..storage.run.state import RunState
from ..storage.store.backend import Retention
from .events import Committed, Event
from .goodput import chunk_length

log = logging.getLogger(__name__)

_DAY_SECONDS = 86_400


def describe_retention(retention: Retention, state: RunState, checkpoint_bytes: int, training_seconds: float) -> str:
    """`state` has the times of a step and an upload, from which the length of a chunk follows."""
    if retention.days is None:
        how_long = "until a lifecycle rule removes them"
        kept_seconds = training_seconds
    else:
        how_long = "for a day" if retention.days == 1 else f"for {retention.days:g} days"
        kept_seconds = min(training_seconds, retention.days * _DAY_SECONDS)
    checkpoints = max(1, math.ceil(kept_seconds / chunk_length(state)))
    return (
        f"The bucket has {retention.feature} on, so it keeps deleted checkpoints {how_long}, and bills them. "
        f"For this run they will come to about {format_bytes(checkpoints * checkpoint_bytes)}. {retention.remedy}"
    )


class DeletedFilesNotice:
    """A subscriber that warns once, at the first commit, when the size of a checkpoint and the speed are known."""

    def __init__(self, retention: Retention, current_state: Callable[[], RunState]) -> None:
        self._retention = retention
        self._current_state = current_state
        self._has_warned = False

    def __call__(self, event: Event) -> None:
        if self._has_warned or not isinstance(event, Committed) or not event.rows:
            return
        self._has_warned = True
        state = self._current_state()
        assert state.plan
        steps = state.plan.total_steps - state.step + len(event.rows)  # those of this chunk, and those to come
        log.warning("%s", describe_retention(self._retention, state, event.size, steps * state.step_seconds))
