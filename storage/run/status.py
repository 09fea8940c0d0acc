"""A run at a glance."""

from typing import Literal

from ...core.records import DatasetSummary, Machine, Record
from ..store import Store
from . import liveness
from .goodput import Advice, advice, goodput
from .ledger import Head
from .state import Origin, Phase, RunState, TimeSpent

State = Literal["preparing", "running", "interrupted"] | Phase


class Status(Record):
    run: str
    state: State
    step: int
    """The last one that is committed."""
    live_step: int | None
    """The last one trained, while the run is running."""
    total_steps: int | None
    tokens: int
    checkpoints: tuple[int, ...]
    weights_sha256: str | None
    validation_loss: float | None
    """This is the loss of the newest checkpoint that is evaluated."""
    dataset: DatasetSummary | None
    lineage: tuple[Origin, ...]
    """This says where its first weights came from, then where those came from."""
    holder: str | None
    machine: Machine | None
    error: str | None
    seconds: TimeSpent
    goodput: float | None = None
    """This share of `seconds` went into committed steps."""
    advice: Advice | None = None
    """This one change would raise goodput most."""


def status_of(store: Store, head: Head, state: RunState) -> Status:
    status = released_status(store.url, state)
    if not (claim := state.claim):
        return status
    status = status.replace(holder=f"process {claim.pid} on {claim.host}", error=None)
    if not liveness.is_alive(store, head, claim):
        return status.replace(state="interrupted")
    beat = liveness.last_beat(store, claim)
    return status.replace(
        state="running" if state.plan else "preparing", live_step=max(state.step, beat.step if beat else 0)
    )


def released_status(url: str, state: RunState) -> Status:
    latest, plan = state.latest, state.plan
    return Status(
        run=url,
        state=state.phase,
        step=state.step,
        live_step=None,
        total_steps=plan.total_steps if plan else state.config.train.steps,
        tokens=latest.tokens if latest else 0,
        checkpoints=tuple(checkpoint.step for checkpoint in state.checkpoints),
        weights_sha256=latest.weights_sha256 if latest else None,
        validation_loss=next((kept.evaluation.loss for kept in reversed(state.checkpoints) if kept.evaluation), None),
        dataset=plan.dataset if plan else None,
        lineage=state.origins,
        holder=None,
        machine=state.machine,
        error=state.error,
        seconds=state.time,
        goodput=goodput(state),
        advice=advice(state),
    )
