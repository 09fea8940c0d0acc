"""Reduces any number of steps to a curve that can be drawn, and draws it.

A run may have millions of steps, and a picture only a few hundred points. So steps are put into bins of equal width.
A mean alone would hide a spike of one step, so each bin also keeps its lowest and highest value, drawn as a band.
"""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.text import format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Values = NDArray[np.float64]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS: tuple[str, ...] = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
COLOURS += ("#882255", "#999933", "#7766ee")  # These go on from it, and show on a dark page too.
NOT_FINITE = 1e300
"""Stands for NaN or infinity where such a step must be shown. It outweighs any float32 in a mean or a maximum."""
_MAX_DOTS = 60
"""More dots than this run together, so only the line is drawn."""


class Curve(NamedTuple):
    """A point for each bin that has values."""

    x: Values
    mean: Values
    low: Values
    high: Values


class CurveBinner:
    """Takes values in any number of parts, in constant memory."""

    def __init__(self, last_x: float, points: int, first_x: float = 0) -> None:
        self._first_x = first_x
        self._bin_width = max(last_x - first_x, 1) / points
        self._count = np.zeros(points)
        self._x_sum = np.zeros(points)
        self._y_sum = np.zeros(points)
        self._low = np.full(points, np.inf)
        self._high = np.full(points, -np.inf)

    def add(self, xs: Sequence[float] | Values, values: Sequence[float | None] | Values) -> None:
        y = np.asarray(values, float)  # None becomes NaN.
        is_finite = np.isfinite(y)
        x = np.asarray(xs, float)[is_finite]
        y = y[is_finite]
        bins = np.clip(np.ceil((x - self._first_x) / self._bin_width).astype(int) - 1, 0, len(self._count) - 1)
        np.add.at(self._count, bins, np.ones(len(bins)))
        np.add.at(self._x_sum, bins, x)
        np.add.at(self._y_sum, bins, y)
        np.minimum.at(self._low, bins, y)
        np.maximum.at(self._high, bins, y)

    def curve(self) -> Curve:
        used = self._count > 0
        count = self._count[used]
        return Curve(self._x_sum[used] / count, self._y_sum[used] / count, self._low[used], self._high[used])


def new_axes(x_label: str, inches: tuple[float, float]) -> "Axes":
    """Makes the figure without pyplot, which keeps global state and wants the main thread."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure(figsize=inches, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: format_count(value))
    return axes


def draw(axes: "Axes", curve: Curve, colour: str, *, dots: bool = False, label: str = "") -> None:
    if (curve.low < curve.high).any():
        axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.18, linewidth=0)
    max_dots = _MAX_DOTS if dots else 1  # A line through one point is invisible, so that always gets its dot.
    marker = "o" if len(curve.x) <= max_dots else None
    axes.plot(curve.x, curve.mean, color=colour, linewidth=1.3, markersize=4, marker=marker, label=label)


def picture(axes: "Axes", *, transparent: bool = False) -> str:
    """Returns the figure as a PNG in a data URL."""
    figure = axes.get_figure(root=True)
    assert figure
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110, transparent=transparent)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
