"""Decides what a session does next, and where a chunk ends. Everything here is a pure function."""

import math
from typing import NamedTuple

from ...core.config import Config
from ...storage.dataset.order import first_step_with
from ...storage.run.retention import milestones_passed
from ...storage.run.state import Checkpoint, Plan, RunState

FIRST_SECONDS_AFTER_A_KILL = 60.0
_UPLOAD_MARGIN = 1.5


class Progress(NamedTuple):
    """What this session has done so far."""

    steps: int = 0
    chunks: int = 0
    commits: int = 0
    """This also counts a commit of the initial weights."""
    follows_a_kill: bool = False
    evaluations_put_off: bool = False
    out_of_time: bool = False


class Budget(NamedTuple):
    """What the caller, the clock and the signals allow this session."""

    steps: float = math.inf
    chunks: float = math.inf
    seconds_left: float = math.inf
    whole_seconds: float = math.inf
    signalled: bool = False

    def bound_reached(self, progress: Progress) -> bool:
        return progress.steps >= self.steps or progress.chunks >= self.chunks

    def seconds_before(self, upload_seconds: float) -> float:
        """Returns the time for work after which an upload that last took `upload_seconds` must still fit."""
        return self.seconds_left - _UPLOAD_MARGIN * upload_seconds


class Bounds(NamedTuple):
    """A chunk that is to be trained."""

    after_step: int
    until_step: int
    seconds: float = 0.0
    upload_seconds: float = 0.0
    """This much is set aside before a time limit."""


def next_action(state: RunState, progress: Progress, budget: Budget) -> Bounds | Checkpoint | None:
    """Returns a chunk to train, a checkpoint to evaluate, or None when the session should end."""
    if budget.signalled or progress.out_of_time or budget.seconds_left <= 0:
        return None
    # The newest comes first, since that is the one in memory.
    due = next((kept for kept in reversed(state.checkpoints) if kept.awaits_evaluation), None)
    if progress.evaluations_put_off and not state.trained:
        due = None
    # An evaluation comes before the next chunk, while its weights are loaded, unless machines keep dying in it.
    if state.trained or budget.bound_reached(progress) or (due and state.unclean_stops < 2):
        return due
    return _next_chunk(state, progress, budget)


def _next_chunk(state: RunState, progress: Progress, budget: Budget) -> Bounds | None:
    assert state.plan
    config, step = state.config, state.step
    # Weights from `init_from` are saved so that the run needs nothing but its own store.
    if not state.checkpoints and (config.init_from or 0 in config.keep.milestones):
        return Bounds(0, 0)
    if (seconds_left := budget.seconds_before(state.upload_seconds)) <= state.step_seconds:
        # An earlier session's times may include compiling or an outage, and would bar this time limit for good.
        barred = state.step_seconds + _UPLOAD_MARGIN * state.upload_seconds > budget.whole_seconds / 2
        return Bounds(step, step + 1) if barred and not progress.commits else None
    seconds = chunk_seconds(config, progress.commits if progress.follows_a_kill else None)
    if not progress.commits:
        seconds = min(seconds, seconds_left / 2)  # This measures an upload from this machine while there is time.
    end = chunk_end(config, state.plan, step, budget.steps - progress.steps)
    return Bounds(step, end, seconds, state.upload_seconds)


def chunk_end(config: Config, plan: Plan, step: int, steps_left: float) -> int:
    """The last step of the chunk that follows `step`, unless its time runs out first."""
    ends = [plan.total_steps, step + int(min(config.chunk.steps, steps_left))]
    ends += [(step // every + 1) * every for every in (config.evaluate.every_steps, config.keep.every_steps) if every]
    end = min(ends + [milestone for milestone in config.keep.milestones if milestone > step])
    passed = milestones_passed(config.keep, plan.segments, step)
    return first_step_with(lambda later: milestones_passed(config.keep, plan.segments, later) > passed, step + 1, end)


def chunk_seconds(config: Config, chunks_since_kill: int | None) -> float:
    """After a kill chunks start short and double, so that machines with short lives still make progress."""
    seconds = config.chunk.minutes * 60
    if chunks_since_kill is None:
        return seconds
    return min(seconds, FIRST_SECONDS_AFTER_A_KILL * 2.0 ** min(chunks_since_kill, 32))
