"""The report of a run with stages: a table of them, and their curves laid end to end.

Each stage counts its own steps and tokens from zero. On the charts it is moved along to where its weights were taken
from, so a fork shows as two curves that start at the same place.
"""

from ...core.order.segments import tokens_after
from ...core.text import format_cost, format_count, format_duration
from ...storage.stages import StageRun, Stages, read_stage_runs
from ...storage.store import Store
from ..curves import Curve
from ..names import label
from ..stages import status_of_stages
from ..status import Status
from .history import RunHistory, read_run_history
from .layers import LayerMap
from .page import GroupSection, points_per_run

_HEADER = ("Stage", "Starts from", "State", "Step", "Tokens", "Row length", "Machine time", "Cost")


def describe_stages(store: Store, definition: Stages, by: str) -> tuple[list[RunHistory], GroupSection]:
    runs = read_stage_runs(store, definition.stages)
    offsets: dict[str, int] = {}
    histories = []
    for name, run in runs.items():
        source = runs.get(run.stage.source_name or "")
        offsets[name] = offsets[source.stage.name] + _place_of_origin(run, source, by) if source else 0
        if run.has_begun or (run.state and not source):
            histories.append(_moved(read_run_history(run.store, by, points_per_run(len(runs))), offsets[name]))

    whole = status_of_stages(store, definition)
    table: list[tuple[str, ...]] = [_HEADER]
    for status in whole.stages:
        run = runs[str(status.name)]
        length = f"{run.state.config.train.seq_lens[-1]:,}" if run.state and run.state.plan else "-"
        table.append(_row(run.stage.name, run.stage.source or "-", length, status))
    table.append(_row("All", "", "", whole))
    notes = ["Each stage has its own validation text, so a loss cannot be compared with that of another stage."]
    if whole.error and whole.error not in [stage.error for stage in whole.stages]:
        notes.insert(0, whole.error)
    return histories, GroupSection(label(store.url), table, notes, {}, "The stages, end to end")


def _row(name: str, source: str, length: str, status: Status) -> tuple[str, ...]:
    step = f"{status.step:,}" + (f" of {status.total_steps:,}" if status.total_steps else "")
    cost = "-" if status.cost is None else format_cost(status.cost)
    return (
        name,
        source,
        status.state,
        step,
        format_count(status.tokens),
        length,
        format_duration(status.seconds.total),
        cost,
    )


def _place_of_origin(run: StageRun, source: StageRun, by: str) -> int:
    """Returns the step or the tokens of `source` at which `run` began."""
    if not (run.state and run.state.origins and source.state and source.state.plan):
        return 0
    step = run.state.origins[0].step
    return step if by == "step" else tokens_after(source.state.plan.segments, step)


def _moved(history: RunHistory, offset: int) -> RunHistory:
    def moved(curves: dict[str, Curve]) -> dict[str, Curve]:
        return {name: curve._replace(x=curve.x + offset) for name, curve in curves.items()}

    def moved_map(layers: LayerMap | None) -> LayerMap | None:
        return layers._replace(x=layers.x + offset) if layers else None

    return history._replace(
        curves=moved(history.curves),
        bits_per_byte=history.bits_per_byte._replace(x=history.bits_per_byte.x + offset),
        marks=[mark._replace(x=mark.x + offset) for mark in history.marks],
        layers=moved_map(history.layers),
        abandoned=[
            steps._replace(x=steps.x + offset, curves=moved(steps.curves), layers=moved_map(steps.layers))
            for steps in history.abandoned
        ],
    )
