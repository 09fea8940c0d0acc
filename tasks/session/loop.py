"""Decides what a session does next, and where a chunk ends. Everything here is a pure function."""

import math
from typing import NamedTuple

from ...core.config import Config
from ...storage.dataset.order import first_step_with
from ...storage.run.goodput import best_chunk_seconds
from ...storage.run.retention import milestones_passed
from ...storage.run.state import Checkpoint, Plan, RunState

FIRST_SECONDS_AFTER_A_KILL = 60.0
_UPLOAD_MARGIN = 1.5
_UNKNOWN_SECONDS = 3600.0  # An upload that is not measured yet is taken to be this slow.


class Progress(NamedTuple):
    """What this session has done so far."""

    steps: int = 0
    chunks: int = 0
    commits: int = 0
    """This also counts a commit of the initial weights."""
    kills_before: int = 0
    """This many holders were killed between the latest commit and this session."""
    evaluations_put_off: bool = False
    out_of_time: bool = False

    def after_commit(self, steps: int) -> "Progress":
        return self._replace(steps=self.steps + steps, chunks=self.chunks + bool(steps), commits=self.commits + 1)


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


class Snapshot(NamedTuple):
    """A chunk that uploads from host memory. The trainer still holds its weights, or has gone on from them."""

    id: str
    step: int
    steps: int
    awaits_evaluation: bool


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
    return _next_chunk(state, progress, budget, state.step)


def may_overlap(state: RunState, progress: Progress, budget: Budget, steps: int) -> bool:
    """Says whether another chunk can be trained while the one that has just taken `steps` uploads."""
    assert state.plan
    goes_on = not (budget.signalled or progress.out_of_time or budget.bound_reached(progress.after_commit(steps)))
    goes_on &= bool(steps) and state.step + steps < state.plan.total_steps
    # An older checkpoint's evaluation would take the trainer's memory, and a machine that keeps dying needs a commit.
    is_clear = state.unclean_stops < 2 and not any(kept.awaits_evaluation for kept in state.checkpoints)
    # Before a time limit both uploads must fit, at a speed that this machine has shown.
    has_time = budget.seconds_before(2 * state.upload_seconds if progress.commits else _UNKNOWN_SECONDS) > 0
    return state.config.chunk.overlap and goes_on and is_clear and has_time


def action_during(snapshot: Snapshot, state: RunState, progress: Progress, budget: Budget) -> Bounds | Snapshot | None:
    """Works as `next_action` does while `snapshot` uploads. None means that the session should wait for its commit."""
    if budget.signalled or progress.out_of_time or budget.seconds_before(2 * state.upload_seconds) <= 0:
        return None
    if snapshot.awaits_evaluation and not progress.evaluations_put_off:
        return snapshot
    # Its commit is not counted yet, since a session's first upload must be measured before a chunk relies on it.
    return _next_chunk(state, progress._replace(steps=progress.steps + snapshot.steps), budget, snapshot.step)


def _next_chunk(state: RunState, progress: Progress, budget: Budget, step: int) -> Bounds | None:
    assert state.plan
    config = state.config
    # Weights from `init_from` are saved so that the run needs nothing but its own store.
    if not state.checkpoints and (config.init_from or 0 in config.keep.milestones):
        return Bounds(0, 0)
    if (seconds_left := budget.seconds_before(state.upload_seconds)) <= state.step_seconds:
        # An earlier session's times may include compiling or an outage, and would bar this time limit for good.
        barred = state.step_seconds + _UPLOAD_MARGIN * state.upload_seconds > budget.whole_seconds / 2
        return Bounds(step, step + 1) if barred and not progress.commits and step == state.step else None
    seconds = chunk_seconds(state, progress)
    if not progress.commits:
        seconds = min(seconds, seconds_left / 2)  # This measures an upload from this machine while there is time.
    end = chunk_end(config, state.plan, step, budget.steps - progress.steps)
    return Bounds(step, end, seconds, state.upload_seconds)


def chunk_end(config: Config, plan: Plan, step: int, steps_left: float) -> int:
    """The last step of the chunk that follows `step`, unless its time runs out first."""
    most = plan.total_steps if config.chunk.steps == "auto" else config.chunk.steps
    ends = [plan.total_steps, step + int(min(most, steps_left))]
    periods = config.evaluate.every_steps, config.evaluate.tasks and config.evaluate.tasks_every_steps
    ends += [(step // every + 1) * every for every in (*periods, config.keep.every_steps) if every]
    end = min(ends + [milestone for milestone in config.keep.milestones if milestone > step])
    passed = milestones_passed(config.keep, plan.segments, step)
    return first_step_with(lambda later: milestones_passed(config.keep, plan.segments, later) > passed, step + 1, end)


def chunk_seconds(state: RunState, progress: Progress) -> float:
    """After a kill chunks start short and double, so that machines with short lives still make progress.

    `auto` has allowed for kills already, so there it takes a machine that died without a commit.
    """
    minutes = state.config.chunk.minutes
    seconds, kills = (best_chunk_seconds(state), 2) if minutes == "auto" else (60 * minutes, 1)
    if progress.kills_before < kills:
        return seconds
    return min(seconds, FIRST_SECONDS_AFTER_A_KILL * 2.0 ** min(progress.commits, 32))
