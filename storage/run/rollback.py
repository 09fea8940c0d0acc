"""Makes an earlier checkpoint the latest."""

from ...core.config.contract import with_contract
from ...core.errors import DamagedCheckpointError, DamagedError
from ..dataset.order import skipping
from ..store import Store
from .checkpoints import check_intact
from .state import Checkpoint, RunState


def rolled_back(store: Store, state: RunState, target: Checkpoint | None, skip_batches: int = 0) -> RunState:
    """The state at `target`, with its contract, once its files have been checked. None is the start."""
    assert state.plan
    config, plan, seconds = state.config, state.plan, 0.0
    if target:
        manifest = check_intact(store, target)
        config, plan, seconds = with_contract(config, manifest.config), manifest.plan, manifest.step_seconds
    else:
        # With no step left, the run starts on its present dataset, as a new one would.
        first = next(segment for segment in plan.segments if segment.dataset == plan.manifest)
        plan = plan.replace(segments=(first.replace(after_step=0, tokens_before=0),))
    step = target.step if target else 0
    if skip_batches:
        plan = plan.replace(segments=skipping(plan.segments, step, skip_batches))
    undone = state.time.steps - seconds
    return state.replace(
        config=config,
        plan=plan,
        checkpoints=tuple(kept for kept in state.checkpoints if target and kept.step <= step),
        faults=0,
        time=state.time.plus(steps=-undone, redone=undone),
    )


def fallen_back(store: Store, state: RunState) -> RunState:
    """The state at the newest intact checkpoint before the latest."""
    for candidate in reversed(state.checkpoints[:-1]):
        try:
            return rolled_back(store, state, candidate)
        except DamagedCheckpointError:
            continue
    if len(state.checkpoints) == 1 and state.checkpoints[0].parent is None and not state.starts_midway:
        return rolled_back(store, state, None)  # only the first chunk is lost
    raise DamagedError(
        f"No checkpoint of {store.url} is intact.",
        "If this is a copy, finish copying it; else restore a checkpoint from a backup. Nothing was deleted.",
    )
