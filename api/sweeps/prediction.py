"""The `predict` command: what a sweep over model sizes and training lengths says about a larger run.

It fits a scaling law to the sweep's complete arms and trains nothing. The intervals are estimates, which widen with the
distance from the arms.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

from ...core.errors import BadInputError
from ...core.records import Record
from ...runtime.sweeps.definition import open_sweep
from ...runtime.sweeps.ranking import rank
from ..training import Path


class Prediction(Record):
    law: str
    points: int
    misfit: float
    """An arm is typically this share of its loss away from the law."""
    backtest: float
    """A law that was fitted without the largest arm misses that arm by this share."""
    parameters: int | None = None
    """Null, as are `tokens` and `loss`, where only the law was asked for."""
    tokens: int | None = None
    loss: float | None = None
    interval: tuple[float, float] | None = None
    """The loss of one such run is likely to lie in it. It covers noise and `drift`, and has no stated probability."""
    drift: float | None = None
    """The interval is wider by this share on each side, for the errors of laws on arms that they have not seen."""
    parameters_interval: tuple[float, float] | None = None
    """For a budget, the best size is likely to lie in this."""
    operations: float | None = None
    notes: tuple[str, ...] = ()


def predict(
    sweep: Path,
    target: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    budget: float | str | None = None,
    trust_code: bool = False,
) -> Prediction:
    """Fits a scaling law to a sweep, and gives the loss to expect of `target`, or the best size for a `budget`.

    With only `overrides`, the target is the sweep's own config. A budget is operations, or a time such as "10h".
    """
    from ...runtime.sweeps.ladder import cautions, ladder_of, size_for_budget, size_of_target

    if budget is not None and (target or overrides):
        raise BadInputError("Both a budget and a target were given.", "Give one or the other.")
    opened = open_sweep(os.fspath(sweep))
    ladder = ladder_of(rank(opened))
    fit = ladder.fit
    prediction = Prediction(law=str(fit.law), points=len(fit.points), misfit=fit.misfit, backtest=ladder.backtest)
    if budget is not None:
        size = size_for_budget(ladder, budget)
    elif target or overrides:
        url = os.fspath(target) if target else None
        size = size_of_target(ladder, opened, url, overrides or {}, trust_code=trust_code)
    else:
        return prediction
    return prediction.replace(
        parameters=round(size.parameters),
        parameters_interval=size.parameters_interval,
        tokens=round(size.tokens),
        operations=size.operations,
        loss=float(fit.law.loss(size.parameters, size.tokens)),
        interval=fit.interval(size.parameters, size.tokens),
        drift=math.expm1(fit.drift(size.parameters, size.tokens)),
        notes=(*size.notes, *cautions(ladder, size)),
    )
