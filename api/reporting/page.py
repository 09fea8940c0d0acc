"""Lays stories out as a page. Only numbers go into the charts; every text passes through the template's escaping."""

import base64
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from itertools import cycle
from typing import NamedTuple

import jinja2
import numpy as np

from ...core.text import printable
from ...core.units import format_count, format_duration
from ...tasks.tracking import curves
from ...tasks.tracking.names import label
from .story import Stint, Story

MARK = "Milepost report"

_CHARTS = {
    "loss": "Training loss",
    "validation": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}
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
_LISTED_STINTS = 100
_DRAWN_STINTS = 1000
_LONGEST_TEXT = 2000


class _Bar(NamedTuple):
    """A stint on the timeline, in per cent of its width."""

    left: float
    width: float
    stint: Stint


def render(stories: Sequence[Story], by: str) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.filters |= {
        "count": format_count,
        "duration": format_duration,
        "commas": "{:,}".format,
        "clock": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S}",
        "ending": lambda ending: _ENDINGS.get(ending, ending),
        "cut": lambda text: text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT),
    }
    labels = [label(story.status.run) for story in stories]
    runs = [
        {
            "name": name if labels.count(name) == 1 else story.status.run,
            "colour": colour,
            "story": story,
            "uses": [(key, title, getattr(story.status.seconds, key)) for key, title in _USES.items()],
            "lanes": _lanes(story.stints[-_DRAWN_STINTS:]),
            "listed": story.stints[::-1][:_LISTED_STINTS],
            "interruptions": sum(stint.ending == "interrupted" for stint in story.stints),
            "config": json.dumps(story.state.config.model_dump(mode="json"), indent=2, ensure_ascii=False)[:50_000],
        }
        for story, name, colour in zip(stories, labels, cycle(curves.COLOURS))
    ]
    charts = [{"key": key, "title": title, "source": _chart(stories, key, by)} for key, title in _CHARTS.items()]
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(mark=MARK, runs=runs, charts=charts, by=by, now=datetime.now(UTC).timestamp())


def _chart(stories: Sequence[Story], key: str, by: str) -> str | None:
    """Returns the chart as a data URL, or None if no run has a point for it."""
    drawn = [(story.curves[key], colour) for story, colour in zip(stories, cycle(curves.COLOURS))]
    if not (drawn := [(curve, colour) for curve, colour in drawn if len(curve.x)]):
        return None
    axes = curves.new_axes(by, (6, 3.2) if key in ("loss", "validation") else (4, 2.6))
    for curve, colour in drawn:
        curves.draw(axes, curve, colour, dots=key == "validation")
    lows, highs = (np.concatenate([getattr(curve, end) for curve, _ in drawn]) for end in ("low", "high"))
    if key in ("loss", "grad_norm") and 0 < lows.min() < highs.max() / 30:
        axes.set_yscale("log")  # else one spike flattens all the rest
    elif key not in ("loss", "validation"):
        axes.set_ylim(bottom=0)
    if key == "tokens_per_second":
        axes.yaxis.set_major_formatter(lambda value, _: format_count(value))
    return "data:image/svg+xml;base64," + base64.b64encode(curves.picture(axes, "svg")).decode()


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
