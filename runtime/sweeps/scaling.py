"""Fits loss = E + (A / parameters^alpha + B / tokens^beta)^gamma, and says how far it can be trusted.

A few arms cannot fix all six numbers. So two forms of five compete: a sum, where gamma is 1, and a coupled one, where
E is 0. In the second a larger model gains more from more tokens, as small models do.

Noise is only part of a prediction's error, since a real curve bends away from either form. So the law is also fitted
without its largest size, and without its longest length, and an interval grows at the rate at which those laws miss
the arms that they have not seen. That is an estimate, with no stated probability.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, nnls

from ...core.errors import BadInputError

Array = NDArray[np.float64]

_NOISE_SHARE = 0.95
"""An interval starts from this central share of the refits with fresh noise."""
_SAME_VALUE = 0.05
"""Sizes or lengths whose logarithms are this close count as one, since a length is rounded to whole batches."""
_UNKNOWNS = 5
_LEAST_POINTS, _LEAST_VALUES, _LEAST_SPAN = 7, 3, 2.0
_EXPONENTS = 0.02, 2.0
_MOST_MISFIT, _MOST_CORRELATION = 0.03, 0.98
RESAMPLES = 300


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float

    @property
    def operations(self) -> float:
        return 6 * self.parameters * self.tokens


class Law(NamedTuple):
    floor: float
    gamma: float
    size_term: float
    alpha: float
    length_term: float
    beta: float
    size: float
    """The two terms are their values at this size and the next length, which keeps the fit well conditioned."""
    length: float
    level: float = 1.0
    """The coupled form is scaled by this, for the same reason."""

    def loss(self, parameters: Any, tokens: Any) -> Any:
        by_size = self.size_term * (self.size / parameters) ** self.alpha
        return (
            self.floor + self.level * (by_size + self.length_term * (self.length / tokens) ** self.beta) ** self.gamma
        )

    def best_parameters(self, operations: float) -> float:
        """At the best size, each term falls as fast with more of the budget as the other rises."""
        growth = operations / (6 * self.size * self.length)
        balance = self.alpha * max(self.size_term, 1e-12) / (self.beta * max(self.length_term, 1e-12))
        return float(
            self.size * np.exp(min(50, (np.log(balance) + self.beta * np.log(growth)) / (self.alpha + self.beta)))
        )

    def __str__(self) -> str:
        scale = self.level ** (1 / self.gamma)
        a, b = scale * self.size_term * self.size**self.alpha, scale * self.length_term * self.length**self.beta
        terms = f"{a:.4g} / parameters^{self.alpha:.3f} + {b:.4g} / tokens^{self.beta:.3f}"
        return f"{self.floor:.3f} + {terms}" if self.gamma == 1 else f"({terms})^{self.gamma:.3f}"


class HeldOut(NamedTuple):
    """A law that has not seen the arms of the largest size, or those of the longest length."""

    law: Law
    error: float
    """This is its worst error on those arms, as the logarithm of a ratio of losses."""
    distance: float
    """They lie this far beyond the arms that it has seen, also as a logarithm."""


class Fit(NamedTuple):
    law: Law
    points: tuple[Point, ...]
    misfit: float
    """An arm is typically this share of its loss away from the law."""
    others: tuple[Law, ...]
    """These were fitted to the same arms with fresh noise, and show what else the arms allow."""
    noises: tuple[float, ...]
    """Each of them comes with the noise of one more run."""

    held_out: tuple[HeldOut, HeldOut]
    """The first is for size, and the second for length."""

    def noise_interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        """Noise alone moves the loss of one such run this far, if the law's form holds."""
        losses = [
            law.loss(parameters, tokens) * np.exp(noise) for law, noise in zip(self.others, self.noises, strict=True)
        ]
        return _central(losses)

    def drift(self, parameters: float, tokens: float) -> float:
        """Carries the errors on held-out arms as far as this run lies outside the arms. The result is a logarithm."""
        total = 0.0
        sizes, lengths, _ = np.array(self.points, float).T
        for held_out, values, target in zip(self.held_out, (sizes, lengths), (parameters, tokens), strict=True):
            outside = max(0.0, np.log(target / values.max()), np.log(values.min() / target))
            total += held_out.error * outside / held_out.distance
        return float(total)

    def interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        low, high = self.noise_interval(parameters, tokens)
        factor = float(np.exp(self.drift(parameters, tokens)))
        return low / factor, high * factor

    def parameters_interval(self, operations: float) -> tuple[float, float]:
        """Spans the best sizes that noise allows, and those that the held-out laws choose."""
        sizes = [*_central([law.best_parameters(operations) for law in self.others])]
        sizes += [each.law.best_parameters(operations) for each in self.held_out]
        return min(sizes), max(sizes)


def _central(values: Sequence[float]) -> tuple[float, float]:
    low, high = np.quantile(values, [(1 - _NOISE_SHARE) / 2, (1 + _NOISE_SHARE) / 2])
    return float(low), float(high)


def fit(points: Sequence[Point], resamples: int = RESAMPLES) -> Fit:
    """Raises BadInputError, with the reason, where the points cannot support a law."""
    _require_spread(points)
    sizes, lengths, losses = np.array(points, float).T
    starts, freedom = _starts(sizes, lengths, losses), len(points) - _UNKNOWNS
    law = _best_of(starts, sizes, lengths, losses)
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
    # So few points leave the noise itself uncertain, so each resample draws its own. It chooses its form too.
    random, others, noises = np.random.default_rng(0), [], []
    for sigma in misfit * np.sqrt(freedom / random.chisquare(freedom, resamples)):
        others.append(_best_of(starts, sizes, lengths, expected * np.exp(random.normal(0, sigma, len(points)))))
        noises.append(random.normal(0, sigma))
    held_out = _hold_out(points, sizes), _hold_out(points, lengths)
    return Fit(law, tuple(points), misfit, tuple(others), tuple(noises), held_out)


def _hold_out(points: Sequence[Point], values: Array) -> HeldOut:
    """Leaves out the points with the largest of `values`, which are their sizes or their lengths."""
    is_seen = np.log(values.max() / values) > _SAME_VALUE
    law = fit_law(list(itertools.compress(points, is_seen)))
    sizes, lengths, losses = np.array(points, float)[~is_seen].T
    error = np.abs(np.log(law.loss(sizes, lengths) / losses)).max()
    return HeldOut(law, float(error), float(np.log(values.max() / values[is_seen].max())))


def fit_law(points: Sequence[Point]) -> Law:
    sizes, lengths, losses = np.array(points, float).T
    return _best_of(_starts(sizes, lengths, losses), sizes, lengths, losses)


def _starts(sizes: Array, lengths: Array, losses: Array) -> list[Law]:
    """Gives a law of each form. The terms are linear once the exponents are chosen, so those are searched."""
    size, length, level = (float(np.exp(np.log(each).mean())) for each in (sizes, lengths, losses))
    sums, coupled, ones = [], [], np.ones(len(losses))
    for alpha, beta in itertools.product(np.geomspace(0.05, 1.5, 12), repeat=2):
        terms = np.stack([(size / sizes) ** alpha, (length / lengths) ** beta, ones], axis=1)
        (by_size, by_length, floor), error = nnls(terms / losses[:, None], ones)
        sums.append((error, Law(floor, 1.0, by_size, alpha, by_length, beta, size, length)))
        for gamma in (0.08, 0.15, 0.3, 0.6):
            (by_size, by_length), error = nnls(terms[:, :2] / (losses[:, None] / level) ** (1 / gamma), ones)
            coupled.append((gamma * error, Law(0.0, gamma, by_size, alpha, by_length, beta, size, length, level)))
    return [_refined(min(tries)[1], sizes, lengths, losses)[1] for tries in (sums, coupled)]


def _best_of(starts: Sequence[Law], sizes: Array, lengths: Array, losses: Array) -> Law:
    return min(_refined(start, sizes, lengths, losses) for start in starts)[1]


def _refined(start: Law, sizes: Array, lengths: Array, losses: Array) -> tuple[float, Law]:
    """Returns the squared error, and the best law of the form that `start` has."""
    exponent, positive = _EXPONENTS, (0, np.inf)
    bounds = {"floor": positive} if start.gamma == 1 else {"gamma": (0.02, 0.99)}
    bounds |= {"size_term": positive, "alpha": exponent, "length_term": positive, "beta": exponent}

    def law_of(values: Array) -> Law:
        return start._replace(**dict(zip(bounds, values.tolist(), strict=True)))

    first, limits = [getattr(start, name) for name in bounds], np.array(list(bounds.values())).T
    found = least_squares(lambda it: np.log(law_of(it).loss(sizes, lengths) / losses), first, bounds=limits)
    return found.cost, law_of(found.x)


def _require_spread(points: Sequence[Point]) -> None:
    remedy = "A ladder of three sizes by three lengths is enough, as in --vary model.hidden=… --vary train.tokens=…"
    if len(points) < _LEAST_POINTS:
        raise _refusal(
            f"it has {len(points)} complete pairs of size and length, and a fit needs {_LEAST_POINTS}", remedy
        )
    sizes, lengths, _ = np.log(np.array(points, float).T)
    for what, values in (("sizes", sizes), ("lengths", lengths)):
        if 1 + (np.diff(np.sort(values)) > _SAME_VALUE).sum() < _LEAST_VALUES or np.ptp(values) < np.log(_LEAST_SPAN):
            raise _refusal(f"a fit needs {_LEAST_VALUES} {what}, the largest at least twice the smallest", remedy)
    if abs(np.corrcoef(sizes, lengths)[0, 1]) > _MOST_CORRELATION:
        raise _refusal("size and length change together, so their effects cannot be told apart", remedy)


def _refusal(reason: str, remedy: str) -> BadInputError:
    return BadInputError(f"The sweep cannot support a scaling law: {reason}.", remedy)
