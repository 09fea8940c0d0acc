"""The status of a run with stages, which adds up those of its stages.

Steps, tokens, time and cost are sums. The model's figures are those of the last stage, since that is what the run's URL
stands for as a checkpoint. The state, the health and the holder are those of the stage that is under way.
"""

from ..core.order.segments import tokens_after
from ..storage.groups import read_pause
from ..storage.run import control, layout
from ..storage.stages import StageRun, Stages, read_stage_runs, ready_runs, staleness
from ..storage.store import Store
from .status import State, Status, Waiting, added_up, empty_status, status_of


def status_of_stages(store: Store, definition: Stages) -> Status:
    runs = read_stage_runs(store, definition.stages)
    ready = [run.stage.name for run in ready_runs(runs)]
    is_paused = bool(ready and read_pause(store, definition))
    waiting = None if is_paused else _waiting_for_a_tick(store, runs)
    by_name = {}
    for name, run in runs.items():
        status = empty_status(run.store.url, "waiting")
        if run.head.state:
            status = status_of(run.store, run.head, run.head.state, waiting=waiting if [name] == ready[:1] else None)
        if status.state == "stopped" and not run.has_begun and name not in ready:
            status = status.replace(state="waiting")
        by_name[name] = status.replace(name=name)

    held = [name for name, status in by_name.items() if status.state in ("running", "preparing")]
    unfinished = [name for name in ready if not runs[name].is_finished]
    current = by_name[next(iter(held + unfinished + ready), definition.stages[-1].name)]
    stages = tuple(by_name[stage.name] for stage in definition.stages)
    last = stages[-1]
    whole = added_up(store.url, stages, _state_of(current, is_held=bool(held), is_paused=is_paused)).replace(
        stages=stages,
        current_stage=current.name,
        seconds_left=_seconds_left(runs, by_name, current),
        **current.model_dump(include={"holder", "error", "pause_asked", "training_loss"}),
        health=tuple(finding for status in stages for finding in status.health),
        recoveries=tuple(recovery for status in stages for recovery in status.recoveries),
        machine=current.machine,
        advice=current.advice,
        exports=tuple(export for status in stages for export in status.exports),
        **{field: getattr(last, field) for field in _OF_THE_MODEL},
    )
    if stale := staleness(store, runs):
        return whole.replace(state="failed", error=str(stale))
    return whole


_OF_THE_MODEL = (
    "checkpoints",
    "weights_sha256",
    "validation_loss",
    "validation_loss_by_source",
    "bits_per_byte",
    "best_step",
    "best_validation_loss",
    "last_is_worse",
    "tasks",
    "tasks_step",
    "tokenizer_sha256",
    "dataset",
    "lineage",
)


def _state_of(current: Status, *, is_held: bool, is_paused: bool) -> State:
    if is_paused and not is_held:
        return "paused"
    return "stopped" if current.state == "waiting" else current.state


def _waiting_for_a_tick(store: Store, runs: dict[str, StageRun]) -> Waiting | None:
    """The schedule is the whole's. A stage is not late for the time in which the stages before it were training."""
    schedule = control.read_schedule(store)
    if not schedule:
        return None
    ages = [control.schedule_age(store)]
    for run in runs.values():
        if run.state:
            ages.append(run.store.age(layout.entry_path(run.state.advanced_slot)) or 0.0)
    return Waiting(idle_seconds=min(ages), tick_seconds=schedule.gap_seconds)


def _seconds_left(runs: dict[str, StageRun], statuses: dict[str, Status], current: Status) -> float | None:
    """A stage that has not been timed is taken to go at the pace of one that has. Longer rows make that too short."""
    timed = [status for status in (current, *statuses.values()) if status.tokens and status.goodput]
    seconds = 0.0
    for name, status in statuses.items():
        state = runs[name].state
        if status.seconds_left is not None:
            seconds += status.seconds_left
        elif timed and state and state.plan:
            pace = (timed[0].seconds.total - timed[0].seconds.preparation) / timed[0].tokens
            seconds += pace * tokens_after(state.plan.segments, state.plan.total_steps)
        else:
            return None
    return seconds
