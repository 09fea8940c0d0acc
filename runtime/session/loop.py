"""Decides what a session does next, and where a chunk ends.

Everything here is a pure function of three values: the run's state in the ledger, what this session has done so far
(`Progress`), and what it may still do (`Budget`). A session that continues a run therefore decides as the one before
it would have, and the rules can be tested from a table.
"""

import math
from typing import NamedTuple

from ...core.config import Config
from ...core.order.segments import first_step_where
from ...monitoring.goodput import best_chunk_seconds
from ...storage.run.plan import Plan
from ...storage.run.retention import milestones_passed
from ...storage.run.state import Checkpoint, RunState

# The length of the first chunk after a kill. Even a machine with a short life lasts this long.
FIRST_SECONDS_AFTER_A_KILL = 60.0
# By then a chunk is longer than any that can be asked for, and many more doublings would overflow a float.
_MOST_DOUBLINGS = 32
# One kill may be chance. After this many without a commit, nothing is allowed to delay the next commit.
_REPEATED_KILLS = 2
# An upload may be slower than the last one, so this many times its duration is set aside before a time limit.
_UPLOAD_MARGIN = 1.5
# Uploads that this machine has not measured yet are assumed to be this slow.
_UNMEASURED_UPLOAD_SECONDS = 3600.0


class Progress(NamedTuple):
    """What this session has done so far."""

    steps: int = 0
    chunks: int = 0
    commits: int = 0
    """Unlike `chunks`, this also counts a commit of the initial weights."""
    kills_before: int = 0
    """The number of processes that were killed between the latest commit and this session."""
    evaluations_put_off: bool = False
    """An evaluation was cut short, so no other is tried until training is over."""
    out_of_time: bool = False

    def after_commit(self, steps: int) -> "Progress":
        chunks = self.chunks + 1 if steps else self.chunks
        return self._replace(steps=self.steps + steps, chunks=chunks, commits=self.commits + 1)


class Budget(NamedTuple):
    """What the caller, the clock and the signals allow this session."""

    steps: float = math.inf
    chunks: float = math.inf
    seconds_left: float = math.inf
    whole_seconds: float = math.inf
    """The whole time limit, of which `seconds_left` remain."""
    signalled: bool = False

    def bound_reached(self, progress: Progress) -> bool:
        return progress.steps >= self.steps or progress.chunks >= self.chunks

    def seconds_before(self, upload_seconds: float) -> float:
        """Returns the time for work after which an upload that last took `upload_seconds` must still fit."""
        return self.seconds_left - _UPLOAD_MARGIN * upload_seconds


class ChunkBounds(NamedTuple):
    """A chunk that is to be trained. It ends at `until_step` or after `seconds`, whichever comes first."""

    after_step: int
    until_step: int
    seconds: float = 0.0
    upload_seconds: float = 0.0
    """The expected duration of its upload, which must fit before a time limit."""


class Snapshot(NamedTuple):
    """Names a checkpoint that is not committed yet. Its tensors are in the trainer, and are usually not copied."""

    id: str
    step: int
    steps: int
    """The number of steps in its chunk."""
    awaits_evaluation: bool


def next_action(
    state: RunState, progress: Progress, budget: Budget, pending: Snapshot | None = None
) -> ChunkBounds | Checkpoint | Snapshot | None:
    """Returns a chunk to train, a checkpoint to evaluate, or None if nothing should be started.

    `pending` is a snapshot that uploads in the background. The session then goes on from that, not from the ledger.
    """
    step = state.step
    checkpoints: tuple[Checkpoint | Snapshot, ...] = state.checkpoints
    reserved_seconds = 0.0
    if pending:
        step = pending.step
        checkpoints = (pending,)  # Any other would have to be loaded in its place.
        reserved_seconds = 2 * state.upload_seconds  # Its own upload, and that of the next chunk.
        # Its commit is not counted yet, since a session's first upload must be measured before a chunk relies on it.
        progress = progress._replace(steps=progress.steps + pending.steps)

    if budget.signalled or progress.out_of_time or budget.seconds_before(reserved_seconds) <= 0:
        return None

    # The newest comes first, since that is the one in memory.
    to_evaluate = next((checkpoint for checkpoint in reversed(checkpoints) if checkpoint.awaits_evaluation), None)
    if progress.evaluations_put_off and not state.trained:
        to_evaluate = None
    if state.trained or budget.bound_reached(progress):
        return to_evaluate
    # An evaluation comes before the next chunk, while its weights are loaded, unless machines keep dying in it.
    if to_evaluate and state.unclean_stops < _REPEATED_KILLS:
        return to_evaluate
    return _next_chunk(state, progress, budget, step)


def may_overlap(state: RunState, progress: Progress, budget: Budget, steps: int) -> bool:
    """Says whether another chunk can be trained while the one that has just taken `steps` uploads."""
    assert state.plan
    if not state.config.chunk.overlap:
        return False
    if steps == 0 or state.step + steps >= state.plan.total_steps:
        return False
    if state.step + steps == state.returning_to:
        return False  # A recovery's remedy must follow this commit, before any other step.
    if budget.signalled or progress.out_of_time or budget.bound_reached(progress.after_commit(steps)):
        return False
    if state.unclean_stops >= _REPEATED_KILLS:
        return False
    if any(checkpoint.awaits_evaluation for checkpoint in state.checkpoints):
        return False  # Its evaluation comes next, and takes the trainer's memory.
    # Before a time limit both uploads must fit, at a speed that this machine has shown.
    both_uploads = 2 * state.upload_seconds if progress.commits else _UNMEASURED_UPLOAD_SECONDS
    return budget.seconds_before(both_uploads) > 0


def _next_chunk(state: RunState, progress: Progress, budget: Budget, step: int) -> ChunkBounds | None:
    """Returns the chunk that follows `step`, or None if there is no time for one."""
    assert state.plan
    config = state.config
    # A chunk of no steps saves the initial weights. With `init_from`, the run then needs nothing but its own store.
    if not state.checkpoints and (config.init_from or 0 in config.keep.milestones or state.returning_to == 0):
        return ChunkBounds(0, 0)

    seconds_left = budget.seconds_before(state.upload_seconds)
    if seconds_left <= state.step_seconds:
        # An earlier session's times may include compiling or an outage, and would bar every job with this time
        # limit. If they take most of the limit, one step is trained to measure them again.
        one_step_and_upload = state.step_seconds + _UPLOAD_MARGIN * state.upload_seconds
        is_first_chunk = not progress.commits and step == state.step
        if is_first_chunk and one_step_and_upload > budget.whole_seconds / 2:
            return ChunkBounds(step, step + 1)
        return None

    seconds = chunk_seconds(state, progress)
    if not progress.commits:
        seconds = min(seconds, seconds_left / 2)  # This measures an upload from this machine while there is time.
    end = chunk_end(config, state.plan, step, budget.steps - progress.steps)
    if state.returning_to:
        end = min(end, state.returning_to)
    return ChunkBounds(step, end, seconds, state.upload_seconds)


def chunk_end(config: Config, plan: Plan, step: int, steps_left: float) -> int:
    """Returns the last step of the chunk that follows `step`, unless its time runs out first.

    Only the end of a chunk has a checkpoint, so a chunk ends at every step that is to be evaluated or kept.
    """
    most_steps = plan.total_steps if config.chunk.steps == "auto" else config.chunk.steps
    ends = [plan.total_steps, step + int(min(most_steps, steps_left))]
    periods = [config.evaluate.every_steps, config.keep.every_steps]
    if config.evaluate.tasks:
        periods.append(config.evaluate.tasks_every_steps)
    ends += [(step // period + 1) * period for period in periods if period]
    ends += [milestone for milestone in config.keep.milestones if milestone > step]

    # Milestones in tokens or epochs have no step of their own, so the first step that passes one is searched for.
    passed = milestones_passed(config.keep, plan.segments, step)

    def passes_another(later: int) -> bool:
        return milestones_passed(config.keep, plan.segments, later) > passed

    return first_step_where(passes_another, step + 1, min(ends))


def chunk_seconds(state: RunState, progress: Progress) -> float:
    """After a kill, chunks start short and double, so that machines with short lives still make progress."""
    minutes = state.config.chunk.minutes
    if minutes == "auto":
        seconds = best_chunk_seconds(state)
        starts_short = progress.kills_before >= _REPEATED_KILLS  # `auto` has allowed for single kills already.
    else:
        seconds = 60 * minutes
        starts_short = progress.kills_before > 0
    if not starts_short:
        return seconds
    return min(seconds, FIRST_SECONDS_AFTER_A_KILL * 2.0 ** min(progress.commits, _MOST_DOUBLINGS))
