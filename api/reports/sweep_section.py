"""The top of a sweep's report: its ranking, the score against each setting, and its scaling law."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.ticker import NullLocator

from ...core.errors import BadInputError
from ...core.text import format_count, printable
from ...monitoring import curves
from ...monitoring.names import label
from ...monitoring.report.page import SweepSection
from ...runtime.sweeps.definition import open_sweep
from ...runtime.sweeps.ladder import ladder_of
from ...runtime.sweeps.ranking import Arm, SweepResult, as_number, rank, table_of
from ...runtime.sweeps.scaling import Fit
from ...storage.store import Store

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GREY = "#7d8791"  # It reads on a light page and on a dark one.


def describe_sweep(store: Store) -> tuple[SweepResult, SweepSection]:
    result = rank(open_sweep(store.url))
    done, notes, metric = [arm for arm in result.arms if arm.mean is not None], list(result.notes), result.metric
    keys = dict.fromkeys(key for arm in done for key in arm.settings)
    pictures = {
        f"{metric.replace('_', ' ').capitalize()} by {key}": _against(key, done, metric)
        for key in keys
        if len({str(arm.settings.get(key)) for arm in done}) > 1
    }
    if len({arm.parameters for arm in done}) > 1 and len({arm.tokens for arm in done}) > 1:
        try:
            fit = ladder_of(result, resamples=0).fit  # The report shows no interval.
            notes.append(f"The arms follow loss = {fit.law}, to within {fit.misfit:.2%}.")
            pictures |= {
                "The scaling law, for each size": _law(fit),
                "Residuals: each arm's loss above the law": _residuals(fit),
            }
        except BadInputError as refusal:
            notes.append(f"{refusal.cause} {refusal.remedy}")
    return result, SweepSection(f"Sweep {label(store.url)}", table_of(result), notes, pictures)


def _axes(x_label: str) -> "Axes":
    axes = curves.new_axes("", (5.4, 3))
    axes.set_xlabel(printable(x_label), color=_GREY, parse_math=False)
    axes.grid(color=_GREY, alpha=0.25)
    axes.tick_params(colors=_GREY)
    axes.spines[:].set_color(_GREY)
    return axes


def _log_scale(axes: "Axes", ticks: Sequence[float], names: Sequence[str]) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(ticks, names)


def _against(key: str, arms: Sequence[Arm], metric: str) -> str:
    """Each arm is a dot, and the line joins the best recipe at each value."""
    names = [printable(str(arm.settings.get(key, "default")))[-24:] for arm in arms]
    numbers = [as_number(arm.settings.get(key)) for arm in arms]
    is_numeric = None not in numbers
    places = [number or 0 for number in numbers] if is_numeric else [sorted(set(names)).index(name) for name in names]
    ticks, axes = dict(sorted(zip(places, names, strict=True))), _axes(key)
    if is_numeric and min(places) > 0:
        _log_scale(axes, list(ticks), [""] * len(ticks))
    axes.set_xticks(list(ticks), list(ticks.values()), parse_math=False)
    axes.scatter(places, [arm.score(metric) or 0 for arm in arms], s=18, color=curves.COLOURS[0], alpha=0.7)
    if is_numeric and key != "seed":
        best = [min(arm.mean or 0 for arm, at in zip(arms, places, strict=True) if at == place) for place in ticks]
        axes.plot(list(ticks), best, color=curves.COLOURS[0], linewidth=1.3)
    return curves.picture(axes, transparent=True)


def _by_size(fit: Fit) -> list[tuple[float, str, curves.Values, curves.Values]]:
    sizes, lengths, losses = np.array(fit.points, float).T
    colours = zip(np.unique(sizes), curves.COLOURS * len(sizes), strict=False)
    return [(size, colour, lengths[sizes == size], losses[sizes == size]) for size, colour in colours]


def _by_tokens(fit: Fit) -> "Axes":
    axes, lengths = _axes("tokens"), {format_count(point.tokens): point.tokens for point in fit.points}
    _log_scale(axes, list(lengths.values()), list(lengths))
    return axes


def _law(fit: Fit) -> str:
    axes, every = _by_tokens(fit), [point.tokens for point in fit.points]
    line = np.geomspace(min(every) / 1.3, max(every) * 2, 50)
    for size, colour, lengths, losses in _by_size(fit):
        axes.plot(line, fit.law.loss(size, line), color=colour, linewidth=1.3, label=f"{format_count(size)} parameters")
        axes.scatter(lengths, losses, s=18, color=colour)
    axes.legend(frameon=False, labelcolor=_GREY)
    return curves.picture(axes, transparent=True)


def _residuals(fit: Fit) -> str:
    axes = _by_tokens(fit)
    axes.axhline(0, color=_GREY, linewidth=1)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:+.2%}")
    for size, colour, lengths, losses in _by_size(fit):
        axes.scatter(lengths, losses / fit.law.loss(size, lengths) - 1, s=18, color=colour)
    return curves.picture(axes, transparent=True)
