"""Fits loss = E + A / parameters^alpha + B / tokens^beta, and says how far it can be trusted."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, nnls

from ...core.errors import BadInputError

Array = NDArray[np.float64]

CONFIDENCE = 0.95
_UNKNOWNS = 5
_LEAST_POINTS, _LEAST_VALUES, _LEAST_SPAN = 7, 3, 2.0
_EXPONENTS = 0.02, 2.0
_MOST_MISFIT, _MOST_CORRELATION = 0.03, 0.98
_RESAMPLES = 300


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float

    @property
    def operations(self) -> float:
        return 6 * self.parameters * self.tokens


class Law(NamedTuple):
    floor: float
    size_term: float
    alpha: float
    length_term: float
    beta: float
    size: float
    """The two terms are their values at this size and the next length, which keeps the fit well conditioned."""
    length: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        by_size = self.size_term * (self.size / parameters) ** self.alpha
        return self.floor + by_size + self.length_term * (self.length / tokens) ** self.beta

    def best_parameters(self, operations: float) -> float:
        """At the best size, each term falls as fast with more of the budget as the other rises."""
        growth = operations / (6 * self.size * self.length)
        balance = self.alpha * max(self.size_term, 1e-12) / (self.beta * max(self.length_term, 1e-12))
        return float(
            self.size * np.exp(min(50, (np.log(balance) + self.beta * np.log(growth)) / (self.alpha + self.beta)))
        )

    def __str__(self) -> str:
        a, b = self.size_term * self.size**self.alpha, self.length_term * self.length**self.beta
        return f"{self.floor:.3f} + {a:.4g} / parameters^{self.alpha:.3f} + {b:.4g} / tokens^{self.beta:.3f}"


class Fit(NamedTuple):
    law: Law
    points: tuple[Point, ...]
    misfit: float
    """An arm is typically this share of its loss away from the law."""
    others: tuple[Law, ...]
    """These were fitted to the same arms with fresh noise, and show what else the arms allow."""
    noises: tuple[float, ...]
    """Each of them comes with the noise of one more run."""

    def interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        losses = [
            law.loss(parameters, tokens) * np.exp(noise) for law, noise in zip(self.others, self.noises, strict=True)
        ]
        return central(losses)


def central(values: Sequence[float]) -> tuple[float, float]:
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def fit(points: Sequence[Point], resamples: int = _RESAMPLES) -> Fit:
    """Raises BadInputError, with the reason, where the points cannot support a law."""
    _require_spread(points)
    sizes, lengths, losses = np.array(points, float).T
    law, freedom = fit_law(points), len(points) - _UNKNOWNS
    expected = law.loss(sizes, lengths)
    misfit = float(np.sqrt((np.log(losses / expected) ** 2).sum() / freedom))
    if misfit > _MOST_MISFIT:
        worst = points[int(np.abs(np.log(losses / expected)).argmax())]
        raise _refusal(
            f"the arms miss the best law by {misfit:.1%}, "
            f"most at {worst.parameters:,.0f} parameters and {worst.tokens:,.0f} tokens",
            "Tune the learning rate of that arm, or train the shortest arms for longer.",
        )
    for what, ends in (("size", law.loss(sizes, law.length)), ("length", law.loss(law.size, lengths))):
        if ends.max() / ends.min() - 1 < max(2 * misfit, 1e-3):
            raise _refusal(
                f"the loss does not fall with the {what} by more than its noise",
                "Widen the range of both, or train for longer.",
            )
    # So few points leave the noise itself uncertain, so each resample draws its own.
    random, others, noises = np.random.default_rng(0), [], []
    for sigma in misfit * np.sqrt(freedom / random.chisquare(freedom, resamples)):
        others.append(_refined(law, sizes, lengths, expected * np.exp(random.normal(0, sigma, len(points)))))
        noises.append(random.normal(0, sigma))
    return Fit(law, tuple(points), misfit, tuple(others), tuple(noises))


def fit_law(points: Sequence[Point]) -> Law:
    """The terms are linear once the exponents are chosen, so a search of those finds the right valley."""
    sizes, lengths, losses = np.array(points, float).T
    size, length = (float(np.exp(np.log(each).mean())) for each in (sizes, lengths))
    tries = []
    for alpha, beta in itertools.product(np.geomspace(0.05, 1.5, 12), repeat=2):
        terms = np.stack([np.ones(len(points)), (size / sizes) ** alpha, (length / lengths) ** beta], axis=1)
        (floor, by_size, by_length), error = nnls(terms / losses[:, None], np.ones(len(points)))
        tries.append((error, Law(floor, by_size, alpha, by_length, beta, size, length)))
    return _refined(min(tries)[1], sizes, lengths, losses)


def _refined(start: Law, sizes: Array, lengths: Array, losses: Array) -> Law:
    def law_of(values: Array) -> Law:
        return Law._make([*values.tolist(), start.size, start.length])

    lowest, highest = _EXPONENTS
    bounds = [0, 0, lowest, 0, lowest], [np.inf, np.inf, highest, np.inf, highest]
    found = least_squares(lambda it: np.log(law_of(it).loss(sizes, lengths) / losses), start[:_UNKNOWNS], bounds=bounds)
    return law_of(found.x)


def _require_spread(points: Sequence[Point]) -> None:
    remedy = "A ladder of three sizes by three lengths is enough, as in --vary model.hidden=… --vary train.tokens=…"
    if len(points) < _LEAST_POINTS:
        raise _refusal(
            f"it has {len(points)} complete pairs of size and length, and a fit needs {_LEAST_POINTS}", remedy
        )
    sizes, lengths, _ = np.log(np.array(points, float).T)
    for what, values in (("sizes", sizes), ("lengths", lengths)):
        if 1 + (np.diff(np.sort(values)) > 0.05).sum() < _LEAST_VALUES or np.ptp(values) < np.log(_LEAST_SPAN):
            raise _refusal(f"a fit needs {_LEAST_VALUES} {what}, the largest at least twice the smallest", remedy)
    if abs(np.corrcoef(sizes, lengths)[0, 1]) > _MOST_CORRELATION:
        raise _refusal("size and length change together, so their effects cannot be told apart", remedy)


def _refusal(reason: str, remedy: str) -> BadInputError:
    return BadInputError(f"The sweep cannot support a scaling law: {reason}.", remedy)
