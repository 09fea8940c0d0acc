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
        plan = plan.replace(segments=plan.segments[:1]) if plan.segments[0].dataset == plan.manifest else plan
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
    if len(state.checkpoints) == 1 and state.checkpoints[0].parent is None:
        return rolled_back(store, state, None)  # only the first chunk is lost
    raise DamagedError(
        f"No checkpoint of {store.url} is intact.",
        "If this is a copy, finish copying it; else restore a checkpoint from a backup. Nothing was deleted.",
    )
