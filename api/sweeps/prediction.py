"""What a sweep over sizes and lengths says about a larger run."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ...core.config import Config
from ...core.config.contract import resolve, with_batch
from ...core.errors import BadInputError
from ...core.records import Record
from ...core.text import parse_duration
from ...runtime.setup.target import open_target, run_of
from ...runtime.sweeps.definition import Sweep, open_sweep
from ...runtime.sweeps.ranking import rank
from ..training import Path

if TYPE_CHECKING:
    from ...runtime.sweeps.ladder import Ladder

_MANY_EPOCHS = 4


class Prediction(Record):
    law: str
    points: int
    misfit: float
    """An arm is typically this share of its loss away from the law."""
    backtest: float
    """A law that was fitted without the largest arm misses that arm by this share."""
    parameters: int | None = None
    """These three are null where only the law was asked for."""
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
    from ...runtime.sweeps.ladder import ladder_of

    if budget is not None and (target or overrides):
        raise BadInputError("Both a budget and a target were given.", "Give one or the other.")
    ladder = ladder_of(rank(opened := open_sweep(os.fspath(sweep))))
    fit, notes = ladder.fit, list[str]()
    found = Prediction(law=str(fit.law), points=len(fit.points), misfit=fit.misfit, backtest=ladder.backtest)
    if budget is not None:
        operations = _operations(budget, ladder, notes)
        parameters = fit.law.best_parameters(operations)
        tokens = operations / 6 / parameters
        found = found.replace(parameters_interval=fit.parameters_interval(operations))
    elif target or overrides:
        parameters, tokens = _size_of(opened, ladder, target, overrides or {}, trust_code, notes)
    else:
        return found
    return found.replace(
        parameters=round(parameters),
        tokens=round(tokens),
        operations=6 * parameters * tokens,
        loss=float(fit.law.loss(parameters, tokens)),
        interval=fit.interval(parameters, tokens),
        drift=math.expm1(fit.drift(parameters, tokens)),
        notes=(*notes, *_cautions(ladder, parameters, tokens)),
    )


def _operations(budget: float | str, ladder: "Ladder", notes: list[str]) -> float:
    try:
        operations = float(budget)
    except ValueError:
        try:
            seconds = parse_duration(str(budget))
        except ValueError:
            seconds = math.nan
        state = ladder.largest
        tokens_per_second = state.vitals.speed.latest if state.vitals else 0
        operations = seconds * 6 * (state.parameters or 0) * tokens_per_second
        device = state.machine.device_name if state.machine else "its machine"
        notes.append(
            f"The time is counted in steps, at the pace of {ladder.arm.name} on {device}. "
            "A larger model usually does more operations a second."
        )
    if not (least := min(point.operations for point in ladder.fit.points)) <= operations < 1e30:
        raise BadInputError(
            f"{budget} is no budget, or is less than the smallest arm's {least:.2g} operations.",
            "Give operations, as in 1e18, or a time with its unit, as in 10h.",
        )
    return operations


def _size_of(
    sweep: Sweep,
    ladder: "Ladder",
    target: Path | None,
    overrides: Mapping[str, Any],
    trust_code: bool,
    notes: list[str],
) -> tuple[int, int]:
    from ...model.network.build import build_network
    from ...runtime.setup.trust import network_source

    arm, plan = ladder.largest.config, ladder.largest.plan
    assert plan
    if not target or run_of(os.fspath(target), overrides).url == sweep.store.url:
        # The sweep's own config names the sweep as its run.
        opened = sweep.draft({}, overrides)
    else:
        opened = open_target(os.fspath(target), overrides)
    config = opened.config
    if config.tokenizer != arm.tokenizer:
        raise BadInputError(
            "The target has another tokenizer than the sweep, so their losses do not compare.",
            "Set `tokenizer` to the sweep's.",
        )
    if (config.data.train, config.data.validation) != (arm.data.train, arm.data.validation):
        notes.append("The target names other data than the sweep. The prediction is for the sweep's data.")
    source = network_source(opened, trust_code=trust_code, will_run=True)
    config = resolve(config, vocabulary=arm.model.vocab_size or 0, total_steps=1)
    return build_network(config, "meta", source).parameter_count, _tokens_of(
        config, plan.dataset.train_tokens, plan.words_per_token
    )


def _tokens_of(config: Config, epoch_tokens: int, words_per_token: float | None) -> int:
    train = config.train
    if train.steps:
        return train.steps * with_batch(config).train.step_tokens
    return round(train.tokens or (train.epochs or 0) * epoch_tokens or (train.words or 0) / (words_per_token or 1))


def _cautions(ladder: "Ladder", parameters: float, tokens: float) -> Iterator[str]:
    if (reach := 6 * parameters * tokens / max(point.operations for point in ladder.fit.points)) > 1:
        yield (
            f"That is {reach:,.1f} times the largest arm's compute. "
            "The range covers noise and the law's errors on held-out arms, but the curve may bend more sharply."
        )
    if (plan := ladder.largest.plan) and (epochs := tokens / plan.dataset.train_tokens) > _MANY_EPOCHS:
        yield f"That is {epochs:,.0f} epochs of the sweep's data. The law assumes fresh tokens, so expect worse."
