"""Where a chunk ends, and whether its checkpoint is evaluated."""

from ...core.config import Config
from ...storage.dataset.order import first_step_with
from ...storage.run.retention import milestones_passed
from ...storage.run.state import Plan

FIRST_SECONDS_AFTER_A_KILL = 60.0


def chunk_end(config: Config, plan: Plan, step: int, steps_left: float) -> int:
    """The last step of the chunk that follows `step`, unless its time runs out first."""
    ends = [plan.total_steps, step + int(min(config.chunk.steps, steps_left))]
    ends += [(step // every + 1) * every for every in (config.evaluate.every_steps, config.keep.every_steps) if every]
    end = min(ends + [milestone for milestone in config.keep.milestones if milestone > step])
    passed = milestones_passed(config.keep, plan.segments, step)
    return first_step_with(lambda later: milestones_passed(config.keep, plan.segments, later) > passed, step + 1, end)


def saves_initial_weights(config: Config) -> bool:
    """Weights from `init_from` are saved so that the run needs nothing but its own store."""
    return bool(config.init_from) or 0 in config.keep.milestones


def chunk_seconds(config: Config, chunks_since_kill: int | None) -> float:
    """After a kill chunks start short and double, so that machines with short lives still make progress."""
    seconds = config.chunk.minutes * 60
    if chunks_since_kill is None:
        return seconds
    return min(seconds, FIRST_SECONDS_AFTER_A_KILL * 2.0 ** min(chunks_since_kill, 32))


def evaluation_due(config: Config, plan: Plan, step: int) -> bool:
    every = config.evaluate.every_steps
    return plan.can_evaluate and (not every or step % every == 0 or step == plan.total_steps)
