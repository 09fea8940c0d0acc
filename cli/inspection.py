"""Commands that look at a run."""

import shlex
import sys
from collections.abc import Iterator
from textwrap import fill
from typing import Annotated, Literal

from cyclopts import Parameter

from .. import api
from ..api.inspection import metrics_as_csv
from ..core.errors import BadInputError
from ..core.records import shown_tasks
from ..core.text import counted, format_bytes, format_cost, format_count, format_duration
from ..monitoring.progress import describe_sample
from .options import Json, Run
from .output import say, show_fields, show_json, show_table, until_stdout_closes

_COLUMNS = {"step": "d", "loss": ".4f", "lr": ".3e", "grad_norm": ".4f", "tokens": "d", "tokens_per_second": ".0f"}
_COLUMN_WIDTH = 12
_HEALTH_WIDTH = 100
# A shorter time is left out of the breakdown, where it would be shown as 0.0s.
_LEAST_SECONDS_SHOWN = 0.05


def status(run: Run, /, *, as_json: Json = False) -> None:
    """Show a run's state, progress and checkpoints."""
    found = api.status(run)
    if as_json:
        show_json(found)
        return
    if found.stages:
        _show_stages(found)
        found = _current_stage(found)
        say(f"\nThe stage {found.name}:\n")
    _show_run(found)


def _current_stage(whole: api.Status) -> api.Status:
    return next(stage for stage in whole.stages if stage.name == whole.current_stage)


def describe_position(found: api.Status) -> str:
    if not found.stages:
        return f"step {found.step:,}"
    return f"step {_current_stage(found).step:,} of the stage {found.current_stage}"


def _show_stages(whole: api.Status) -> None:
    current = _current_stage(whole)
    others = [stage for stage in whole.stages if stage is not current]
    show_fields(
        {
            "run": whole.run,
            "state": _describe_state(whole),
            "error": whole.error if whole.error != current.error else None,
            "health": "\n".join(f"{stage.name}: {_describe_health(stage)}" for stage in others if stage.health),
            "time left": _describe_time_left(whole),
            "recovered": _wrapped(describe_recoveries(whole)),
            "tokens": format_count(whole.tokens),
            "export": _describe_exports(whole),
            "storage": format_bytes(whole.bytes) if whole.bytes else None,
            "time": _describe_time(whole),
            "cost": _describe_cost(whole),
        }
    )
    say()
    rows = [
        (
            str(stage.name),
            stage.state,
            _describe_step(stage),
            format_count(stage.tokens),
            "-" if stage.validation_loss is None else f"{stage.validation_loss:.4f}",
        )
        for stage in whole.stages
    ]
    show_table(("Stage", "State", "Step", "Tokens", "Validation loss"), rows)


def _describe_time_left(found: api.Status) -> str | None:
    return f"about {format_duration(found.seconds_left)}" if found.seconds_left else None


def _show_run(found: api.Status) -> None:
    show_fields(
        {
            "run": found.run,
            "state": _describe_state(found),
            "error": found.error,
            "health": _describe_health(found),
            "recovered": _wrapped(describe_recoveries(found)),
            "step": _describe_step(found),
            "time left": _describe_time_left(found),
            "tokens": format_count(found.tokens),
            "epochs": describe_epochs(found),
            "validation loss": _describe_validation(found),
            "best": describe_best(found),
            "tasks": _describe_tasks(found),
            "checkpoints": ", ".join(map(str, found.checkpoints)),
            "set aside": ", ".join(map(str, found.set_aside)),
            "export": _describe_exports(found),
            "storage": format_bytes(found.bytes) if found.bytes else None,
            "weights": found.weights_sha256,
            "lineage": "\n".join(map(_describe_origin, found.lineage)),
            **(describe_dataset(found.dataset) if found.dataset else {}),
            "machine": found.machine and f"{found.machine.device_name}, {found.machine.precision}",
            "time": _describe_time(found),
            "goodput": found.goodput and _describe_goodput(found),
            "cost": _describe_cost(found),
        }
    )


def _describe_state(found: api.Status) -> str:
    text: str = found.state
    if found.holder:
        text += f" ({found.holder})"
    if found.pause_asked:
        text += ", asked to pause"
    return text


def _describe_health(found: api.Status) -> str:
    return _wrapped([finding.message for finding in found.health])


def _wrapped(messages: list[str]) -> str:
    return "\n".join(fill(text, _HEALTH_WIDTH, break_on_hyphens=False, break_long_words=False) for text in messages)


def _describe_step(found: api.Status) -> str:
    text = f"{found.step:,}"
    if found.total_steps:
        text += f" of {found.total_steps:,}"
    if found.shortened_from:
        text += f" (shortened from {found.shortened_from:,})"
    if found.live_step and found.live_step > found.step:
        text += f" committed, now at {found.live_step:,}"
    return text


def describe_epochs(found: api.Status) -> str:
    """Says how often each weighted source is trained on."""
    lines = []
    for name, planned in found.planned_epochs_by_source.items():
        line = f"{planned:,.2f} of {name}"
        if found.step not in (0, found.total_steps):
            line += f" by the end, {found.epochs_by_source[name]:,.2f} so far"
        lines.append(line)
    return "\n".join(lines)


def _describe_time(found: api.Status) -> str:
    return ", ".join(
        f"{format_duration(seconds)} {name.replace('_', '-')} ({seconds / found.seconds.total:.0%})"
        for name, seconds in found.seconds
        if seconds >= _LEAST_SECONDS_SHOWN
    )


def _describe_goodput(found: api.Status) -> str:
    text = f"{found.goodput:.1%} of that time went into committed steps."
    if found.advice:
        text += f"\n{found.advice.change} That adds about {found.advice.gain:.0%}."
    return text


def _describe_validation(found: api.Status) -> str | None:
    if found.validation_loss is None:
        return None
    lines = [f"{found.validation_loss:.4f}"]
    if len(found.validation_loss_by_source) > 1:
        lines += [f"{loss:.4f} on {name}" for name, loss in found.validation_loss_by_source.items()]
    return "\n".join(lines)


def describe_recoveries(found: api.Status) -> list[str]:
    if found.stages:
        return [f"{stage.name}: {recovery}" for stage in found.stages for recovery in stage.recoveries]
    return [str(recovery) for recovery in found.recoveries]


def describe_best(found: api.Status) -> str | None:
    if not found.last_is_worse:
        return None
    return (
        f"Step {found.best_step:,} is clearly better than the last, with validation loss "
        f"{found.best_validation_loss:.4f}. Use {shlex.quote(f'{found.run}@best')}"
    )


def _describe_exports(found: api.Status) -> str:
    lines = []
    for export in found.exports:
        if export.state == "exported":
            text = f"step {export.step:,} in {export.dtype}"
        else:
            text = "when training ends" if export.state == "waiting" else "not made yet. `milepost train` makes it"
            if export.step is not None:
                text += f" (it has step {export.step:,})"
        lines.append(f"{export.to}: {text}")
    return "\n".join(lines)


def _describe_tasks(found: api.Status) -> str | None:
    lines = [f"{name} {value}" for name, value in shown_tasks(found.tasks).items()]
    return "\n".join([f"at step {found.tasks_step:,}:", *lines]) if lines else None


def _describe_cost(found: api.Status) -> str | None:
    if not found.cost:
        return None
    wasted = (found.cost_of_preemptions or 0) / found.cost
    text = f"{format_cost(found.cost)} so far, of which preemptions wasted {wasted:.0%}."
    if found.unpriced_seconds >= 1:
        text += f" {format_duration(found.unpriced_seconds)} had no price."
    return text


def _describe_origin(origin: api.Origin) -> str:
    if origin.kind == "init":
        return f"weights of {origin.source}"
    how = {"import": "imported", "branch": "branched"}[origin.kind]
    return f"{how} from {origin.source} at step {origin.step:,}"


def describe_dataset(dataset: api.DatasetSummary) -> dict[str, str]:
    copies = dataset.validation_documents_in_training
    return {
        "fingerprint": dataset.fingerprint,
        "dataset": f"{counted(dataset.documents, 'document')}, {dataset.train_tokens:,} training "
        f"and {dataset.validation_tokens:,} validation tokens",
        "takes": "; ".join(map(describe_sample, dataset.samples)),
        "left out": ", ".join(f"{count:,} {what}" for what, count in dataset.skipped_by_reason.items()),
        "padding": "" if dataset.padding is None else f"{dataset.padding:.1%} of the rows, which hold whole documents",
        "overlap": f"{counted(copies, 'validation document')} also in training" if copies else "",
    }


def describe_funnel(funnel: api.Funnel) -> str:
    """A source's name and text are put on one line each, so that neither can pass for a line of ours."""
    counts = funnel.model_dump(include={"read", "unusable", "filtered", "copies", "contaminated", "kept"})
    if not funnel.unusable:
        del counts["unusable"]
    width = len(f"{funnel.read:,}")
    lines = [f"data.{funnel.use}: {' '.join(funnel.name.split())}"]
    for outcome, count in counts.items():
        example = " ".join(funnel.examples.get(outcome, "").split())
        if outcome == "contaminated" and funnel.contaminated_passages:
            example = f"(and {counted(funnel.contaminated_passages, 'passage')} of long documents) {example}"
        lines.append(f"  {outcome:<13} {count:>{width},}  {example}".rstrip())
    return "\n".join(lines) + "\n"


def metrics(
    run: Run,
    /,
    *,
    as_json: Json = False,
    as_csv: Annotated[bool, Parameter(name="--csv", help="Print CSV.", show_default=False)] = False,
) -> None:
    """Show a row for each committed step."""
    if as_json and as_csv:
        raise BadInputError("Both --json and --csv were given.", "Choose one.")
    if as_csv:
        for lines in until_stdout_closes(metrics_as_csv(run)):
            print(lines)
        return
    rows = until_stdout_closes(api.metrics(run))
    if as_json:
        _stream_json(rows)
    else:
        print("  ".join(name.rjust(_COLUMN_WIDTH) for name in _COLUMNS))
        for row in rows:
            print(_table_line(row))


def _table_line(row: api.StepRow) -> str:
    cells = []
    for name, style in _COLUMNS.items():
        value = getattr(row, name)
        text = "-" if value is None else format(value, style)
        cells.append(text.rjust(max(_COLUMN_WIDTH, len(name))))
    if row.skipped:
        cells.append(f"skipped: {row.skipped}")
    return "  ".join(cells)


def _stream_json(rows: Iterator[api.StepRow]) -> None:
    """Writes one JSON list, a row at a time, so that the rows need not fit in memory."""
    sys.stdout.write("[")
    separator = ""
    for row in rows:
        sys.stdout.write(separator + row.model_dump_json())
        separator = ",\n"
    sys.stdout.write("]\n")


def batch(run: Run, step: int, /, *, as_json: Json = False) -> None:
    """Show the rows that a step trains on. In a row with a loss mask, ⟦ and ⟧ mark the targets.

    Args:
        step: Counted from 1, as in `metrics`.
    """
    found = api.batch(run, step)
    if as_json:
        show_json(found)
        return
    for number, text in enumerate(found.marked):
        say(f"--- row {number + 1} of {len(found.rows)} ---")
        say(text)


def report(
    run: Run,
    /,
    *more: Annotated[str, Parameter(help="Other runs to overlay.")],
    output: Annotated[str, Parameter(name=["--output", "-o"])] = "report.html",
    by: Literal["step", "tokens"] = "step",
    as_json: Json = False,
) -> None:
    """Write one offline HTML page with curves, samples, interruptions and where the time went.

    Args:
        output: A file or a bucket's URL.
        by: What the curves are plotted against.
    """
    written = api.report([run, *more], output, by=by)
    if as_json:
        show_json(written)
    else:
        say(f"Wrote {written.path} ({format_bytes(written.size)}).")
