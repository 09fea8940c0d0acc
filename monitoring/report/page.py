"""Lays stories out as a page. Every text passes through the template's escaping, or reaches the script as JSON."""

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

from ...core.config.contract import flatten
from ...core.records import shown_tasks
from ...core.text import format_cost, format_count, format_duration, printable
from .. import curves
from ..names import label
from ..status import tokenizers_differ
from .history import Stint, Story

MARK = "Milepost report"

_CHARTS = {
    "loss": "Training loss",
    "validation": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}
_LOSS_ON_A_SOURCE = "Validation loss on "
"""The curve of one source's loss has a key that starts so."""
_LIBRARY = ("bokeh.min.js", "bokeh-api.min.js")
# The library takes 1.4 MB, and a point of all five curves about 100 bytes.
_POINTS_IN_ALL, _MOST_POINTS, _FEWEST_POINTS = 9000, 6000, 200
_USES = {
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
_LISTED_STINTS, _DRAWN_STINTS, _MOST_MARKS = 200, 1000, 50
"""The first two are shared among the runs."""
_LONGEST_TEXT = 2000


class SweepSection(NamedTuple):
    """The top of a sweep's report."""

    title: str
    table: list[tuple[str, ...]]
    notes: list[str]
    pictures: dict[str, str]
    """Each title has a data URL."""


class _Bar(NamedTuple):
    """A stint on the timeline, in per cent of its width."""

    left: float
    width: float
    stint: Stint


def points_for(runs: int) -> int:
    return max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL // runs))


def render(stories: Sequence[Story], by: str, sweep: SweepSection | None = None) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "count": format_count,
        "duration": format_duration,
        "cost": format_cost,
        "commas": "{:,}".format,
        "clock": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S}",
        "ending": lambda ending: _ENDINGS.get(ending, ending),
        "cut": lambda text: text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT),
    }
    labels = [label(story.status.run) for story in stories]
    titles = _CHARTS | {key: key for story in stories for key in story.curves if key not in _CHARTS}
    in_bits = tokenizers_differ(story.status for story in stories)
    if in_bits:
        stories, titles = _across_tokenizers(stories, labels, titles)
    runs = [
        {
            "name": name if labels.count(name) == 1 else story.status.run,
            "colour": colour,
            "story": story,
            "uses": [(key, title, getattr(story.status.seconds, key)) for key, title in _USES.items()],
            "lanes": _lanes(story.stints[-max(20, _DRAWN_STINTS // len(stories)) :]),
            "listed": story.stints[::-1][: max(5, _LISTED_STINTS // len(stories))],
            "tasks": shown_tasks(story.status.tasks),
            "marks": story.marks[-_MOST_MARKS:],
            "interruptions": sum(stint.ending == "interrupted" for stint in story.stints),
            "config": json.dumps(story.state.config.model_dump(mode="json"), indent=2, ensure_ascii=False)[:50_000],
        }
        for story, name, colour in zip(stories, labels, cycle(curves.COLOURS))
    ]
    charts = [
        {
            "id": key if key in _CHARTS else f"chart-{number}",
            "key": key,
            "title": title,
            "is_empty": not any(key in it.curves and len(it.curves[key].x) for it in stories),
        }
        for number, (key, title) in enumerate(titles.items(), 1)
    ]
    return environment.from_string(_own_file("page.html")).render(
        mark=MARK,
        runs=runs,
        sweep=sweep,
        charts=charts,
        by=by,
        in_bits=in_bits,
        differences=_differences(stories),
        data={"by": by, "runs": [_drawn(run) for run in runs]},
        style=Markup(_own_file("page.css")),
        scripts=[Markup(script.replace("</script", "<\\/script")) for script in (*_library(), _own_file("charts.js"))],
        now=datetime.now(UTC).timestamp(),
    )


def _across_tokenizers(
    stories: Sequence[Story], labels: Sequence[str], titles: dict[str, str]
) -> tuple[list[Story], dict[str, str]]:
    """Shows validation in bits per byte. Every other loss is known only per token, and gets a chart for each tokenizer.

    The key of such a chart is the curve's, a space and the tokenizer's number.
    """
    users: dict[str | None, list[str]] = {}
    for story, name in zip(stories, labels, strict=True):
        if story.status.dataset:
            users.setdefault(story.status.tokenizer_sha256, []).append(name)
    numbers = {tokenizer: number for number, tokenizer in enumerate(users, 1)}

    def is_per_token(key: str) -> bool:
        return key == "loss" or key.startswith(_LOSS_ON_A_SOURCE)

    def converted(story: Story) -> Story:
        number = numbers.get(story.status.tokenizer_sha256, 0)
        own = {f"{key} {number}" if is_per_token(key) else key: curve for key, curve in story.curves.items()}
        return story._replace(curves=own | {"validation": story.bits_per_byte})

    separate = {}
    for key, title in (titles | {"validation": "Validation loss, in bits per byte"}).items():
        if not is_per_token(key):
            separate[key] = title
            continue
        for tokenizer, (first, *others) in users.items():
            owners = f"{first} and {len(others)} more" if others else first
            separate[f"{key} {numbers[tokenizer]}"] = f"{title}, per token of {owners}"
    return list(map(converted, stories)), separate


def _own_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _library() -> list[str]:
    """BokehJS is read from its package, whose Python is never imported."""
    folder = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    return [(folder / name).read_text("utf-8") for name in _LIBRARY]


def _drawn(run: dict[str, Any]) -> dict[str, object]:
    def packed(values: curves.Values, dtype: str) -> str:
        return base64.b64encode(values.astype(dtype).tobytes()).decode()

    largest = np.finfo(np.float32).max
    drawn = {
        key: {"x": packed(curve.x, "<f4" if curve.x.max(initial=0) < 2**22 else "<f8"), "size": len(curve.x)}
        | {name: packed(getattr(curve, name).clip(-largest, largest), "<f4") for name in ("mean", "low", "high")}
        for key, curve in run["story"].curves.items()
    }
    marks = [mark._asdict() | {"text": printable(mark.text[:_LONGEST_TEXT])} for mark in run["marks"]]
    return {"name": printable(run["name"]), "colour": run["colour"], "curves": drawn, "marks": marks}


def _differences(stories: Sequence[Story]) -> dict[str, list[str]]:
    """Gives each run's value of every setting in which they differ."""
    settings = [dict(flatten(story.state.config.model_dump(mode="json", exclude={"run"}))) for story in stories]
    keys = dict.fromkeys(key for each in settings for key in each)
    values = {key: [json.dumps(each.get(key), ensure_ascii=False) for each in settings] for key in keys}
    return {key: shown for key, shown in values.items() if len(set(shown)) > 1}


def _lanes(stints: Sequence[Stint]) -> dict[str, list[_Bar]]:
    """A lane for each host. Spot machines can each have a new name, and then they share one."""
    if not stints:
        return {}
    start = min(stint.started for stint in stints)
    span = max(max(stint.ended for stint in stints) - start, 1e-3)
    hosts = {stint.host for stint in stints}
    lanes: dict[str, list[_Bar]] = {}
    for stint in stints:
        bar = _Bar(100 * (stint.started - start) / span, 100 * max(0, stint.ended - stint.started) / span, stint)
        lanes.setdefault(stint.host if len(hosts) <= 8 else f"{len(hosts)} machines", []).append(bar)
    return lanes
