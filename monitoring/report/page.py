"""Lays the histories of runs out as one self-contained HTML page.

page.html is the Jinja template. The scripts beside it draw the charts with BokehJS, and all of them are inlined. The
limits below keep the page to a few megabytes however long the runs are. A run's text is not trusted: all of it passes
through the template's escaping, or reaches the scripts as JSON.
"""

import base64
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import distribution
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from ...core.config import Config
from ...core.config.contract import flatten
from ...core.records import shown_tasks
from ...core.text import counted, format_cost, format_count, format_duration, printable
from ...storage.run.accounts import Recovery
from .. import curves
from ..names import label
from ..status import tokenizers_differ
from .history import SOURCE_LOSS_PREFIX, RunHistory, SessionSummary
from .layers import FIGURES, LayerMap

MARK = "Milepost report"
"""Every report has this near its start, by which it is known as one."""

_CHARTS = {
    "loss": "Training loss",
    "validation": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}
_BOKEH_SCRIPTS = ("bokeh.min.js", "bokeh-api.min.js")
_OWN_SCRIPTS = ("plot.js", "charts.js", "heatmap.js", "controls.js")
_TIME_USES = {
    "steps": "Steps",
    "start_up": "Start-up",
    "preparation": "Preparing data",
    "saving": "Saving",
    "evaluation": "Evaluation",
    "redone": "Redone work",
}
_ENDINGS = {
    "bound": "stopped as asked",
    "signal": "stopped by a signal",
    "time_limit": "out of time",
}

# The runs share this many points. BokehJS takes 1.4 MB, and a point of all five curves about 100 bytes.
_TOTAL_POINTS = 9000
_MAX_POINTS_PER_RUN = 6000
_MIN_POINTS_PER_RUN = 200
# The runs also share the rows of the tables of sessions, and the bars of the timelines. Each shows its latest.
_TOTAL_LISTED_SESSIONS = 200
_MIN_LISTED_SESSIONS = 5
_TOTAL_DRAWN_SESSIONS = 1000
_MIN_DRAWN_SESSIONS = 20
# Limits for each run, and for each message or sample.
_MAX_MARKS = 50
_MAX_CONFIG_LENGTH = 50_000
_MAX_TEXT_LENGTH = 2000
# Beyond this many runs the colours repeat, so a longer legend would not tell them apart.
_MAX_RUNS_IN_LEGEND = len(curves.COLOURS)
# Spot machines can each have a new name. Above this many hosts, they share one lane of the timeline.
_MAX_LANES = 8
# Below this, float32 has a bin's position to a quarter of a step or token. Larger positions are sent as float64.
_MAX_FLOAT32_X = 2**22
# Avoids a division by zero for a run whose entries all have the same time.
_MIN_TIMELINE_SECONDS = 1e-3


class GroupSection(NamedTuple):
    """The top of the report of a sweep, or of a run with stages."""

    title: str
    table: list[tuple[str, ...]]
    notes: list[str]
    pictures: dict[str, str]
    """The data URL of each picture, by its title."""
    heading: str
    """It stands above the runs, which come next."""


class _Bar(NamedTuple):
    """A session on the timeline, in per cent of its width."""

    left: float
    width: float
    session: SessionSummary


def points_per_run(runs: int) -> int:
    """The number of points in each curve of a report on that many runs."""
    return max(_MIN_POINTS_PER_RUN, min(_MAX_POINTS_PER_RUN, _TOTAL_POINTS // runs))


def render(histories: Sequence[RunHistory], by: str, group: GroupSection | None = None) -> str:
    labels = [label(history.status.run) for history in histories]
    titles = dict(_CHARTS)
    for history in histories:
        for key in history.curves:
            titles.setdefault(key, key)
    in_bits = tokenizers_differ(history.status for history in histories)
    if in_bits:
        histories, titles = _across_tokenizers(histories, labels, titles)

    runs: list[dict[str, Any]] = []
    for history, short_name, colour in zip(histories, labels, cycle(curves.COLOURS)):
        name = short_name if labels.count(short_name) == 1 else history.status.run
        runs.append(_run_context(history, name, colour, len(histories)) | {"number": len(runs)})
    charts = [
        _chart_context(key if key in _CHARTS else f"chart-{number}", key, title, runs)
        for number, (key, title) in enumerate(titles.items(), 1)
    ]
    return _template().render(
        mark=MARK,
        runs=runs,
        group=group,
        charts=charts,
        figures=_measured_figures(histories),
        most_in_legend=_MAX_RUNS_IN_LEGEND,
        by=by,
        in_bits=in_bits,
        differences=_differences(histories),
        data={"by": by, "runs": [_chart_data(run) for run in runs]},
        style=Markup(_package_file("page.css")),
        scripts=_scripts(),
        now=datetime.now(UTC).timestamp(),
    )


def _chart_context(element_id: str, key: str, title: str, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def has_points(own: dict[str, curves.Curve]) -> bool:
        return key in own and len(own[key].x) > 0

    def has_abandoned(history: RunHistory) -> bool:
        return any(has_points(steps.curves) for steps in history.abandoned)

    drawn = [run for run in runs if has_points(run["history"].curves) or has_abandoned(run["history"])]
    return {
        "id": element_id,
        "key": key,
        "title": title,
        "runs": drawn,
        "is_loss": key.partition(" ")[0] == "loss",
        "has_recoveries": any(run["history"].status.recoveries for run in drawn),
    }


def _measured_figures(histories: Sequence[RunHistory]) -> dict[str, str]:
    """Gives the titles of the layers' statistics that any of the runs has. With none, there is no heat map."""
    measured = {key for history in histories for layers in _layer_maps(history) for key in layers.figures}
    return {key: title for key, title in FIGURES.items() if key in measured}


def _layer_maps(history: RunHistory) -> list[LayerMap]:
    maps = [history.layers, *(steps.layers for steps in history.abandoned)]
    return [layers for layers in maps if layers]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # The test is for `str` exactly, since Markup is a subclass and must pass as it is.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "count": format_count,
        "duration": format_duration,
        "cost": format_cost,
        "commas": "{:,}".format,
        "clock": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S}",
        "ending": lambda ending: _ENDINGS.get(ending, ending),
        "cut": _truncated,
    }
    return environment.from_string(_package_file("page.html"))


def _truncated(text: str) -> str:
    if len(text) > _MAX_TEXT_LENGTH:
        return text[:_MAX_TEXT_LENGTH] + "…"
    return text


def _run_context(history: RunHistory, name: str, colour: str, run_count: int) -> dict[str, Any]:
    """What the template shows of one run."""
    drawn = max(_MIN_DRAWN_SESSIONS, _TOTAL_DRAWN_SESSIONS // run_count)
    listed = max(_MIN_LISTED_SESSIONS, _TOTAL_LISTED_SESSIONS // run_count)
    config = json.dumps(history.state.config.model_dump(mode="json"), indent=2, ensure_ascii=False)
    return {
        "name": name,
        "colour": colour,
        "history": history,
        "uses": [(key, title, getattr(history.status.seconds, key)) for key, title in _TIME_USES.items()],
        "lanes": _lanes(history.sessions[-drawn:]),
        "listed": list(reversed(history.sessions[-listed:])),
        "tasks": shown_tasks(history.status.tasks),
        "marks": history.marks[-_MAX_MARKS:],
        "recoveries": list(enumerate(history.status.recoveries, 1))[-_MAX_MARKS:],
        "cost_of_recoveries": _cost_of(history.status.recoveries),
        "has_layers": bool(_layer_maps(history)),
        "interruptions": [session.ending for session in history.sessions].count("interrupted"),
        "config": config[:_MAX_CONFIG_LENGTH],
    }


def _cost_of(recoveries: Sequence[Recovery]) -> str:
    steps = sum(recovery.last_step - recovery.checkpoint_step for recovery in recoveries)
    spent = [format_duration(sum(recovery.seconds for recovery in recoveries))]
    if costs := [recovery.cost for recovery in recoveries if recovery.cost is not None]:
        spent.append(format_cost(sum(costs)))
    return f"{counted(len(recoveries), 'recovery', 'recoveries')} cost {counted(steps, 'step')} ({', '.join(spent)})."


def _across_tokenizers(
    histories: Sequence[RunHistory], labels: Sequence[str], titles: dict[str, str]
) -> tuple[list[RunHistory], dict[str, str]]:
    """Shows validation in bits per byte. Every other loss is known only per token, and gets a chart for each tokenizer.

    The key of such a chart is the curve's, a space and the tokenizer's number.
    """
    runs_by_tokenizer: dict[str | None, list[str]] = {}
    for history, name in zip(histories, labels, strict=True):
        if history.status.dataset:
            runs_by_tokenizer.setdefault(history.status.tokenizer_sha256, []).append(name)
    numbers = {tokenizer: number for number, tokenizer in enumerate(runs_by_tokenizer, 1)}

    def is_per_token(key: str) -> bool:
        return key == "loss" or key.startswith(SOURCE_LOSS_PREFIX)

    def converted(history: RunHistory) -> RunHistory:
        number = numbers.get(history.status.tokenizer_sha256, 0)

        def numbered(own: dict[str, curves.Curve]) -> dict[str, curves.Curve]:
            return {f"{key} {number}" if is_per_token(key) else key: curve for key, curve in own.items()}

        return history._replace(
            curves=numbered(history.curves) | {"validation": history.bits_per_byte},
            abandoned=[steps._replace(curves=numbered(steps.curves)) for steps in history.abandoned],
        )

    new_titles = {}
    for key, title in (titles | {"validation": "Validation loss, in bits per byte"}).items():
        if not is_per_token(key):
            new_titles[key] = title
            continue
        for tokenizer, (first, *others) in runs_by_tokenizer.items():
            owners = f"{first} and {len(others)} more" if others else first
            new_titles[f"{key} {numbers[tokenizer]}"] = f"{title}, per token of {owners}"
    return [converted(history) for history in histories], new_titles


def _package_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _scripts() -> list[Markup]:
    """BokehJS and our own scripts, for inlining. BokehJS is read from its package, whose Python is never imported."""
    folder = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    scripts = [(folder / name).read_text("utf-8") for name in _BOKEH_SCRIPTS]
    scripts += [_package_file(name) for name in _OWN_SCRIPTS]
    # A closing tag would end the element, even inside a JavaScript string.
    return [Markup(script.replace("</script", "<\\/script")) for script in scripts]


def _chart_data(run: dict[str, Any]) -> dict[str, object]:
    """What the scripts draw of one run."""
    history: RunHistory = run["history"]
    abandoned = [
        {
            "number": steps.number,
            "x": steps.x,
            "curves": _packed_curves(steps.curves),
            "layers": _packed_map(steps.layers),
        }
        for steps in history.abandoned
    ]
    return {
        "name": printable(run["name"]),
        "colour": run["colour"],
        "curves": _packed_curves(history.curves),
        "marks": [mark._asdict() | {"text": printable(mark.text[:_MAX_TEXT_LENGTH])} for mark in run["marks"]],
        "layers": _packed_map(history.layers),
        "abandoned": abandoned,
    }


def _packed_curves(own: dict[str, curves.Curve]) -> dict[str, object]:
    return {
        key: _packed_places(curve.x) | {name: _packed_values(getattr(curve, name)) for name in ("mean", "low", "high")}
        for key, curve in own.items()
    }


def _packed_map(layers: LayerMap | None) -> dict[str, object] | None:
    if not layers:
        return None
    figures = {
        key: {"names": [printable(name) for name in figure.names], "values": _packed_values(figure.values)}
        for key, figure in layers.figures.items()
    }
    return _packed_places(layers.x) | {"counts": layers.counts.tolist(), "figures": figures}


def _packed_places(x: curves.Values) -> dict[str, object]:
    return {"x": _encoded(x, "<f4" if x.max(initial=0) < _MAX_FLOAT32_X else "<f8"), "size": len(x)}


def _packed_values(values: curves.Values) -> str:
    largest = np.finfo(np.float32).max
    return _encoded(values.clip(-largest, largest), "<f4")


def _encoded(values: curves.Values, dtype: str) -> str:
    """Gives an array as little-endian floats in base64, which is far smaller than JSON's numbers."""
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _settings(config: Config) -> dict[str, Any]:
    """A list of sources or of exports leaves out its items' defaults, which would hide the little that is set."""
    settings = dict(flatten(config.model_dump(mode="json", exclude={"run"})))
    brief = flatten(config.model_dump(mode="json", exclude_defaults=True))
    return settings | {key: value for key, value in brief if isinstance(value, list)}


def _differences(histories: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Gives each run's value of every setting in which they differ."""
    configs = [_settings(history.state.config) for history in histories]
    differences = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [json.dumps(config.get(key), ensure_ascii=False) for config in configs]
        if len(set(values)) > 1:
            differences[key] = values
    return differences


def _lanes(sessions: Sequence[SessionSummary]) -> dict[str, list[_Bar]]:
    """The timeline, with a lane for each host."""
    if not sessions:
        return {}
    start = min(session.started for session in sessions)
    end = max(session.ended for session in sessions)
    seconds = max(end - start, _MIN_TIMELINE_SECONDS)
    hosts = {session.host for session in sessions}
    lanes: dict[str, list[_Bar]] = {}
    for session in sessions:
        left = 100 * (session.started - start) / seconds
        width = 100 * max(0, session.ended - session.started) / seconds
        lane = session.host if len(hosts) <= _MAX_LANES else f"{len(hosts)} machines"
        lanes.setdefault(lane, []).append(_Bar(left, width, session))
    return lanes
