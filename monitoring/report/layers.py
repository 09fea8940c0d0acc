"""Reduces the layers' statistics of any number of steps to the cells of a heat map.

Measured steps are put into bins of equal width, as the curves' steps are. A cell keeps the largest value in its bin,
because the map is there to show what grew.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.records import LayerStats
from ..curves import NOT_FINITE, Values

FIGURES = {
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "update_norm": "Update norm",
    "update_ratio": "Update norm over weight norm",
    "activation_rms": "Activations, root mean square",
    "max_logit": "Largest attention and output logits",
}
"""The title of each statistic. The page opens with the first."""

# A column is a few pixels wide, so a map has this many times fewer of them than a curve has points.
_POINTS_PER_COLUMN = 20
# A deep network gets fewer columns still, so that one statistic takes less of the page than one curve.
_CELLS_PER_POINT = 2
_MIN_COLUMNS = 8


class Figure(NamedTuple):
    """One statistic, for the layers that have it."""

    names: tuple[str, ...]
    values: Values
    """By column and then by layer. NaN is not measured, and NOT_FINITE is a measurement that was not finite."""


class LayerMap(NamedTuple):
    """A column for each bin that has a measured step."""

    x: Values
    counts: NDArray[np.int64]
    """The number of measured steps in each column."""
    figures: dict[str, Figure]


class LayerBinner:
    """Takes one step at a time, in constant memory. `points` is the size of a curve beside which the map stands."""

    def __init__(self, last_x: float, points: int, first_x: float = 0) -> None:
        self._first_x = first_x
        self._width = max(last_x - first_x, 1)
        self._points = points
        self._names: tuple[str, ...] = ()
        self._counts = np.zeros(0, np.int64)
        self._x_sums = np.zeros(0)
        self._largest = np.zeros(0)

    def add(self, x: float, stats: LayerStats) -> None:
        if stats.names != self._names:
            self._start(stats.names)  # A user's network may be changed, and then the map is of its latest layers.
        columns = len(self._counts)
        column = min(max(math.ceil((x - self._first_x) / self._width * columns) - 1, 0), columns - 1)
        self._counts[column] += 1
        self._x_sums[column] += x
        np.fmax(self._largest[column], _table(stats), out=self._largest[column])

    def _start(self, names: tuple[str, ...]) -> None:
        columns = min(self._points // _POINTS_PER_COLUMN, self._points * _CELLS_PER_POINT // len(names))
        columns = max(columns, _MIN_COLUMNS)
        self._names = names
        self._counts = np.zeros(columns, np.int64)
        self._x_sums = np.zeros(columns)
        self._largest = np.full((columns, len(FIGURES), len(names) + 1), np.nan)

    def map(self) -> LayerMap | None:
        """Returns None if no step was measured."""
        used = self._counts > 0
        if not used.any():
            return None
        names = np.array([*self._names, "output"], object)
        figures = {}
        for index, key in enumerate(FIGURES):
            values = self._largest[used, index]
            is_measured = ~np.isnan(values).all(axis=0)
            if is_measured.any():
                figures[key] = Figure(tuple(names[is_measured]), values[:, is_measured])
        return LayerMap(self._x_sums[used] / self._counts[used], self._counts[used], figures)


def _table(stats: LayerStats) -> Values:
    """Has a row for each of FIGURES. After the layers comes a place for the network's output."""
    rows = [
        (*stats.max_attention_logit, stats.max_output_logit) if key == "max_logit" else (*getattr(stats, key), None)
        for key in FIGURES
    ]
    # None becomes NaN in an array, so a NaN that was measured must be told from it first.
    return np.array(
        [[value if value is None or math.isfinite(value) else NOT_FINITE for value in row] for row in rows], float
    )
