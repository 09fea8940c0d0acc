"""Where each arm of a sweep stands, and which of them the halving lets go on."""

import math
from collections.abc import Sequence
from contextlib import suppress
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


class Standing(NamedTuple):
    arm: ArmDefinition
    store: Store
    head: Head
    state: RunState | None
    error: MilepostError | None = None
    """The arm cannot be read, or this process could not train it."""
    until_step: int | None = None
    """The next halving is at this step, and the arm waits there for the others."""
    dropped_at: int | None = None

    @property
    def has_diverged(self) -> bool:
        """This is the one failure that is a result. After any other, the arm still owes the sweep its steps."""
        return bool(self.state and self.state.phase == "failed" and self.state.diverged)

    @property
    def is_done(self) -> bool:
        return bool(self.dropped_at or self.has_diverged or (self.state and self.state.finished))

    def evaluation_at(self, step: int) -> Evaluation | None:
        if not self.state or self.state.step < step:
            return None
        chunks = self.state.checkpoints
        with suppress(DamagedError):
            chunks = chunks if any(it.step == step for it in chunks) else tuple(history.lineage(self.store, self.head))
        return next((chunk.evaluation for chunk in chunks if chunk.step == step), None)


def read_standings(sweep: Sweep, *, decide: bool) -> list[Standing]:
    """With `decide`, a halving whose arms have all arrived gets its cut-off, once and for good."""
    standings = list(overlapped(lambda arm: _read(sweep, arm), sweep.definition.arms, at_once=8))
    for since, step in pairwise((0, *sweep.definition.halve_at)):
        standings = _halved(sweep.store, standings, since, step, decide)
    return standings


def metric_for(standings: Sequence[Standing]) -> str:
    """The loss of a token means nothing across tokenizers."""
    tokenizers = {it.state.plan.tokenizer_sha256 for it in standings if it.state and it.state.plan}
    return "bits_per_byte" if len(tokenizers) > 1 else "loss"


def _read(sweep: Sweep, arm: ArmDefinition) -> Standing:
    store = arm_store(sweep.store, arm)
    try:
        head = read_head(store)
    except UnreachableError:
        raise
    except MilepostError as error:
        return Standing(arm, store, Head(0, None), None, error)
    return Standing(arm, store, head, head.state and control.with_pause(store, head, head.state))


def _halved(store: Store, standings: list[Standing], since: int, step: int, decide: bool) -> list[Standing]:
    """An arm that ends by `step` takes no part. One that is added later must meet the cut-off that the others met."""

    def takes_part(standing: Standing) -> bool:
        plan = standing.state and standing.state.plan
        diverged_before = standing.has_diverged and since and not standing.evaluation_at(since)
        return not (standing.dropped_at or diverged_before or (plan and plan.total_steps <= step))

    cutoff, metric = store.read_record(cutoff_path(step), Cutoff), metric_for(standings)
    arms = {it.arm.name: it for it in standings if takes_part(it)}
    found = {
        name: evaluation.metrics
        for name, it in arms.items()
        if not it.until_step and (evaluation := it.evaluation_at(step))
    }
    if decide and not cutoff and found and all(name in found or it.has_diverged for name, it in arms.items()):
        better_half = sorted(found.values(), key=lambda scores: scores.get(metric, math.inf))[: -(-len(arms) // 2)]
        cutoff = store.publish(cutoff_path(step), Cutoff(scores=better_half[-1]))

    def judged(standing: Standing) -> Standing:
        if standing.arm.name not in arms or standing.has_diverged or standing.until_step:
            return standing
        if not (scores := found.get(standing.arm.name)) or not cutoff:
            return standing._replace(until_step=step)
        is_worse = scores.get(metric, math.inf) > cutoff.scores.get(metric, math.inf)
        return standing._replace(dropped_at=step if is_worse else None)

    return list(map(judged, standings))
