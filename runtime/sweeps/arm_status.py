"""The status of each arm of a sweep, and successive halving, which stops the worse arms early.

An arm is one run of a sweep. At each step in `halve_at`, the arms wait until all have been evaluated. The score of the
worst arm in the better half is then stored as that step's cut-off, and arms that score worse are dropped. Only the
cut-off is stored: each reader works out from it which arms are dropped, so all machines agree.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ...core.errors import DamagedError, MilepostError, UnreachableError
from ...core.records import Evaluation
from ...storage.run import control, history
from ...storage.run.ledger import Head, read_head
from ...storage.run.state import RunState
from ...storage.store import Store
from ...storage.store.transfers import overlapped
from ...storage.sweeps import ArmDefinition, Cutoff, arm_store, cutoff_path
from .definition import Sweep

ARMS_AT_ONCE = 8
"""Number of arms that are read from the store in parallel."""


class ArmStatus(NamedTuple):
    arm: ArmDefinition
    store: Store
    head: Head
    state: RunState | None
    error: MilepostError | None = None
    """Why the arm's ledger cannot be read."""
    until_step: int | None = None
    """The step of the arm's next halving, where it waits for the others."""
    dropped_at: int | None = None
    """The step of the halving that stopped the arm."""

    @property
    def has_diverged(self) -> bool:
        """Divergence is a result of the arm's settings, and ends it. After any other failure, it is tried again."""
        return bool(self.state and self.state.phase == "failed" and self.state.diverged)

    @property
    def is_done(self) -> bool:
        return bool(self.dropped_at or self.has_diverged or (self.state and self.state.finished))

    def evaluation_at(self, step: int) -> Evaluation | None:
        if not self.state or self.state.step < step:
            return None
        checkpoints = self.state.checkpoints
        if not any(checkpoint.step == step for checkpoint in checkpoints):
            # That checkpoint is no longer kept, but the ledger still has its evaluation.
            try:
                checkpoints = tuple(history.lineage(self.store, self.head))
            except DamagedError:
                return None
        return next((checkpoint.evaluation for checkpoint in checkpoints if checkpoint.step == step), None)


def read_arm_statuses(sweep: Sweep, *, decide: bool) -> list[ArmStatus]:
    """Reads every arm. With `decide`, it also stores the cut-off of a halving that all its arms have reached."""
    statuses = list(overlapped(lambda arm: _read_arm(sweep, arm), sweep.definition.arms, at_once=ARMS_AT_ONCE))
    for previous_step, step in pairwise((0, *sweep.definition.halve_at)):
        statuses = _apply_halving(sweep.store, statuses, previous_step, step, decide)
    return statuses


def metric_for(statuses: Sequence[ArmStatus]) -> str:
    """Names the metric to rank by. Losses per token cannot be compared across tokenizers."""
    tokenizers = {status.state.plan.tokenizer_sha256 for status in statuses if status.state and status.state.plan}
    return "bits_per_byte" if len(tokenizers) > 1 else "loss"


def _read_arm(sweep: Sweep, arm: ArmDefinition) -> ArmStatus:
    store = arm_store(sweep.store, arm)
    try:
        head = read_head(store)
    except UnreachableError:
        raise
    except MilepostError as error:
        return ArmStatus(arm, store, Head(0, None), state=None, error=error)
    state = control.with_pause(store, head, head.state) if head.state else None
    return ArmStatus(arm, store, head, state)


def _apply_halving(
    store: Store, statuses: list[ArmStatus], previous_step: int, step: int, decide: bool
) -> list[ArmStatus]:
    """Marks the arms that wait for the halving at `step`, and those that it drops.

    A cut-off never changes, so an arm that is added later must meet the one that the others met.
    """
    cutoff = store.read_record(cutoff_path(step), Cutoff)
    metric = metric_for(statuses)
    contenders = {status.arm.name: status for status in statuses if _takes_part(status, previous_step, step)}
    scores = {}
    for name, status in contenders.items():
        if status.until_step:  # It has yet to pass an earlier halving.
            continue
        if evaluation := status.evaluation_at(step):
            scores[name] = evaluation.metrics

    all_have_arrived = all(name in scores or status.has_diverged for name, status in contenders.items())
    if decide and not cutoff and scores and all_have_arrived:
        best_first = sorted(scores.values(), key=lambda metrics: metrics.get(metric, math.inf))
        better_half = best_first[: math.ceil(len(contenders) / 2)]
        cutoff = store.publish(cutoff_path(step), Cutoff(scores=better_half[-1]))

    def after_halving(status: ArmStatus) -> ArmStatus:
        if status.arm.name not in contenders or status.has_diverged or status.until_step:
            return status
        own_scores = scores.get(status.arm.name)
        if not own_scores or not cutoff:
            return status._replace(until_step=step)
        if own_scores.get(metric, math.inf) > cutoff.scores.get(metric, math.inf):
            return status._replace(dropped_at=step)
        return status

    return [after_halving(status) for status in statuses]


def _takes_part(status: ArmStatus, previous_step: int, step: int) -> bool:
    """An arm is left out of a halving if it was out by the previous one, or if its training ends by `step`."""
    if status.dropped_at:
        return False
    if status.has_diverged and previous_step and not status.evaluation_at(previous_step):
        return False
    plan = status.state.plan if status.state else None
    return not plan or plan.total_steps > step
