"""The status of one run.

It comes from the newest ledger entry, the heartbeat and a few small files, so it takes only a few requests however long
the run is.
"""

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from ..core.config import Data
from ..core.config.data import source_names
from ..core.order.mixture import epochs_by_source
from ..core.records import DatasetSummary, Evaluation, Machine, Record, TaskScores
from ..storage.run import control, layout
from ..storage.run.accounts import Recovery, TimeSpent
from ..storage.run.control import Controls
from ..storage.run.exports import current_export, record_of
from ..storage.run.history import with_health_summary
from ..storage.run.ledger import Head
from ..storage.run.retention import best_of, last_is_clearly_worse
from ..storage.run.scores import scores_of
from ..storage.run.state import Origin, Phase, RunState
from ..storage.store import Store
from .cost import seconds_left
from .goodput import Advice, advice, goodput
from .health import Activity, Finding, findings

State = Literal["preparing", "running", "interrupted", "waiting", "damaged"] | Phase


class ExportStatus(Record):
    to: str
    dtype: str
    state: Literal["waiting", "owed", "exported"]
    """`waiting` is for the end of training. `exported` is by the ledger, which does not know if it was deleted."""
    step: int | None
    """The step that was last exported there in full."""


class Status(Record):
    run: str
    state: State
    """A stage is `waiting` for its turn. Only a list of runs says `damaged`, for one that cannot be read."""
    step: int
    """The last committed step."""
    live_step: int | None
    """The last step trained, while the run is running."""
    total_steps: int | None
    shortened_from: int | None = None
    """The number of steps that was asked for, if a deadline or a cap on cost has lowered `total_steps`."""
    tokens: int
    checkpoints: tuple[int, ...]
    weights_sha256: str | None
    validation_loss: float | None
    """The loss of the newest checkpoint that is evaluated."""
    validation_loss_by_source: dict[str, float] = Field(default_factory=dict)
    """Its loss on each source, by name."""
    epochs_by_source: dict[str, float] = Field(default_factory=dict)
    """How often each weighted source has been trained on, by name."""
    planned_epochs_by_source: dict[str, float] = Field(default_factory=dict)
    """What that comes to by the end of the run."""
    dataset: DatasetSummary | None
    lineage: tuple[Origin, ...]
    """Where its first weights came from, then where those came from."""
    holder: str | None
    machine: Machine | None
    error: str | None
    seconds: TimeSpent
    goodput: float | None = None
    """The share of `seconds` that went into committed steps."""
    advice: Advice | None = None
    """The one change that would raise goodput most."""
    health: tuple[Finding, ...] = ()
    training_loss: float | None = None
    """The median loss of the latest committed steps."""
    seconds_left: float | None = None
    """The machine time that is still needed, at the run's own pace and with its overheads."""
    last_activity: float | None = None
    """The Unix time of the latest entry or heartbeat."""
    pause_asked: bool = False
    """The holder has been asked to pause, and has not yet."""
    bytes: int | None = None
    """The size of the run's own files. Only `status` itself counts them."""
    cost: float | None = None
    """In the currency of `hardware.price_per_hour`, for the time that had a price."""
    unpriced_seconds: float = 0.0
    cost_of_preemptions: float | None = None
    tasks: TaskScores = Field(default_factory=dict)
    """The latest scores on tasks, which are those of `tasks_step`."""
    tasks_step: int | None = None
    best_step: int | None = None
    """The step that `RUN@best` names."""
    best_validation_loss: float | None = None
    last_is_worse: bool = False
    """`validation_loss` is above `best_validation_loss` by more than noise."""
    set_aside: tuple[int, ...] = ()
    """The steps of the checkpoints that rollbacks have left behind. They stay until `prune`."""
    recoveries: tuple[Recovery, ...] = ()
    """Each time that the run went back by itself after a divergence, with what that cost."""
    bits_per_byte: float | None = None
    """The validation loss in bits for each byte of text, which compares across tokenizers."""
    tokenizer_sha256: str | None = None
    """Losses per token compare only between runs that agree in this. Tokens made elsewhere have none."""
    exports: tuple[ExportStatus, ...] = ()
    """One for each target of the config's `export`."""
    stages: tuple["Status", ...] = ()
    """The status of each stage. The steps, tokens, time and cost above are then sums, and the model is the last's."""
    current_stage: str | None = None
    """The stage that is under way or is next. Once all are complete, it is the last."""
    name: str | None = None
    """Only a stage has one."""


class Waiting(NamedTuple):
    """How long a scheduled run has gone without progress."""

    idle_seconds: float
    tick_seconds: float


def tokenizers_differ(statuses: Iterable[Status]) -> bool:
    """Says whether these runs must be compared in bits per byte. One that is not prepared has no tokenizer yet."""
    return len({status.tokenizer_sha256 for status in statuses if status.dataset}) > 1


def status_of(
    store: Store, head: Head, state: RunState, folders: Container[str] = layout.FOLDERS, waiting: Waiting | None = None
) -> Status:
    """The status of a run that a process may be holding.

    A caller that has listed the run passes its `folders`, which saves the requests for those that it lacks. A stage
    is told by `waiting` of the schedule that the whole has.
    """
    assert head.newest
    controls = control.read_controls(store, head) if layout.CONTROL in folders else Controls()
    scores = scores_of(store, state.checkpoints, look=layout.SCORES in folders)
    for kept in state.checkpoints:
        if kept.id in scores and kept.step >= (state.tasks_step or 0):
            state = state.replace(tasks=scores[kept.id], tasks_step=kept.step)
    state, claim = with_health_summary(store, head, state), state.claim
    held = bool(claim and control.is_alive(store, head, claim))
    # A request to pause that no holder is left to act on counts as done.
    paused = controls.pause_asked and not held and not state.finished
    if paused:
        state = state.replace(phase="paused")
    activity = Activity(held=held, interrupted=bool(claim) and not held)
    if controls.schedule and not state.finished:
        seconds_since_progress = store.age(layout.entry_path(state.advanced_slot)) or 0.0
        idle_seconds = min(seconds_since_progress, control.schedule_age(store))
        waiting = Waiting(idle_seconds, controls.schedule.gap_seconds)
    if waiting and not state.finished:
        activity = activity._replace(idle_seconds=waiting.idle_seconds, tick_seconds=waiting.tick_seconds)
    status = released_status(store.url, state, activity).replace(last_activity=head.newest.entry.time)
    if not claim or paused:
        return status
    status = status.replace(holder=f"process {claim.pid} on {claim.host}", error=None)
    if not held:
        return status.replace(state="interrupted")
    beat = control.last_heartbeat(store, claim)
    step = max(state.step, beat.step if beat else 0)
    return status.replace(
        state="running" if state.plan else "preparing",
        live_step=step,
        seconds_left=seconds_left(state, step),
        last_activity=time.time(),
        pause_asked=controls.pause_asked,
    )


def released_status(url: str, state: RunState, activity: Activity = Activity()) -> Status:  # noqa: B008
    """The status that follows from `state` alone, as if nobody held the run. It makes no request to the store."""
    latest = state.latest
    plan = state.plan
    spending = state.spending
    error = state.error
    if not error:
        error = str(state.unfinished_start(url)) if state.awaits_its_data else None
    best = best_of(state.checkpoints)
    evaluation = next((kept.evaluation for kept in reversed(state.checkpoints) if kept.evaluation), None)
    return Status(
        run=url,
        state=state.phase,
        step=state.step,
        live_step=None,
        total_steps=plan.total_steps if plan else state.config.train.steps,
        shortened_from=plan.asked_steps if plan and plan.shortening else None,
        tokens=latest.tokens if latest else 0,
        checkpoints=tuple(checkpoint.step for checkpoint in state.checkpoints),
        weights_sha256=latest.weights_sha256 if latest else None,
        validation_loss=evaluation.loss if evaluation else None,
        validation_loss_by_source=_loss_by_source(evaluation, state.config.data) if evaluation else {},
        epochs_by_source=epochs_by_source(state.config.data, plan.segments, state.step) if plan else {},
        planned_epochs_by_source=epochs_by_source(state.config.data, plan.segments, plan.total_steps) if plan else {},
        dataset=plan.dataset if plan else None,
        lineage=state.origins,
        holder=None,
        machine=state.machine,
        error=error,
        seconds=state.time,
        goodput=goodput(state),
        advice=advice(state),
        health=findings(url, state, activity),
        training_loss=state.vitals.losses.recent if state.vitals else None,
        seconds_left=seconds_left(state, state.step),
        tasks=state.tasks,
        tasks_step=state.tasks_step,
        best_step=best.step if best else None,
        best_validation_loss=best.evaluation.loss if best and best.evaluation else None,
        last_is_worse=last_is_clearly_worse(state.checkpoints),
        set_aside=tuple(sorted(checkpoint.step for checkpoint in state.set_aside)),
        recoveries=state.recoveries,
        bits_per_byte=evaluation.bits_per_byte if evaluation else None,
        tokenizer_sha256=plan.tokenizer_sha256 if plan else None,
        exports=tuple(_export_statuses(state)),
        cost=spending.cost,
        unpriced_seconds=round(max(0.0, state.time.total - spending.priced_seconds), 3),
        cost_of_preemptions=None if spending.cost is None else spending.preempted_cost,
    )


def _export_statuses(state: RunState) -> Iterator[ExportStatus]:
    for target in state.config.export:
        record = record_of(state, target.to)
        step = record.step if record and record.done else None
        status = ExportStatus(to=target.to, dtype=target.dtype, state="waiting", step=step)
        if state.finished:
            status = status.replace(state="exported" if current_export(state, target) else "owed")
        yield status


def _loss_by_source(evaluation: Evaluation, data: Data) -> dict[str, float]:
    """An evaluation names its sources only where there are several."""
    if evaluation.loss_by_source:
        return evaluation.loss_by_source
    names = source_names(data.validation_sources or data.train)
    return {names[0]: evaluation.loss} if len(names) == 1 else {}


def empty_status(url: str, state: State) -> Status:
    return Status(
        run=url,
        state=state,
        step=0,
        live_step=None,
        total_steps=None,
        tokens=0,
        checkpoints=(),
        weights_sha256=None,
        validation_loss=None,
        dataset=None,
        lineage=(),
        holder=None,
        machine=None,
        error=None,
        seconds=TimeSpent(),
    )


def added_up(url: str, runs: Sequence[Status], state: State) -> Status:
    """Returns one status for a sweep's arms or a run's stages, with the sums of their steps, tokens, time and cost."""
    seconds = TimeSpent()
    for run in runs:
        seconds = seconds.plus(**dict(run.seconds))
    totals = [run.total_steps for run in runs if run.total_steps]
    asked_steps = sum(run.shortened_from or run.total_steps or 0 for run in runs)
    priced = [run for run in runs if run.cost is not None]
    is_live = any(run.live_step for run in runs)
    return empty_status(url, state).replace(
        step=sum(run.step for run in runs),
        live_step=sum(run.live_step or run.step for run in runs) if is_live else None,
        total_steps=sum(totals) if runs and len(totals) == len(runs) else None,
        shortened_from=asked_steps if any(run.shortened_from for run in runs) else None,
        tokens=sum(run.tokens for run in runs),
        seconds=seconds,
        goodput=seconds.steps / seconds.total if seconds.steps else None,
        last_activity=max((run.last_activity for run in runs if run.last_activity), default=None),
        cost=sum(run.cost or 0.0 for run in priced) if priced else None,
        cost_of_preemptions=sum(run.cost_of_preemptions or 0.0 for run in priced) if priced else None,
        unpriced_seconds=sum(run.unpriced_seconds for run in runs),
    )
