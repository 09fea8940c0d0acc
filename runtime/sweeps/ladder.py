"""Reads a sweep as a ladder of small models, and places a larger run on the scaling law that they follow.

The complete arms give one point for each pair of size and training length, and scaling.py fits the law. A prediction
then needs the parameters and tokens of the larger run, from its config or from a budget. The law holds only for the
sweep's tokenizer and data, so another tokenizer is refused, and other data or a long extrapolation gets a note.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...core.config import Config
from ...core.config.contract import resolve, with_batch
from ...core.errors import BadInputError
from ...core.text import parse_duration
from ...storage.run.ledger import open_run
from ...storage.run.state import RunState
from ...storage.store import open_store
from ..setup.target import open_target, run_of
from .definition import Sweep
from .ranking import Arm, SweepResult
from .scaling import OPERATIONS_PER_PARAMETER, RESAMPLES, Fit, Point, fit, fit_law

# Lengths this close count as one, since a length comes to slightly different tokens under each batch size.
_SAME_LENGTH = 0.05
# Up to about this many epochs, repeated tokens are nearly as good as fresh ones.
_MANY_EPOCHS = 4
# Far beyond any real budget. It also rules out infinity.
_MAX_OPERATIONS = 1e30


class Ladder(NamedTuple):
    fit: Fit
    largest: RunState
    """The state of the arm with the most operations, which is the most like a large run."""
    arm: Arm
    """That arm's row in the ranking."""

    @property
    def backtest(self) -> float:
        """The relative error on the largest arm of a law that was fitted without it."""
        *rest, last = sorted(self.fit.points, key=lambda point: point.operations)
        return float(fit_law(rest).loss(last.parameters, last.tokens) / last.loss - 1)


class RunSize(NamedTuple):
    """The run whose loss is to be predicted."""

    parameters: float
    tokens: float
    notes: list[str]
    parameters_interval: tuple[float, float] | None = None
    """For a budget, the range in which the best size is likely to lie."""

    @property
    def operations(self) -> float:
        return OPERATIONS_PER_PARAMETER * self.parameters * self.tokens


def ladder_of(result: SweepResult, resamples: int = RESAMPLES) -> Ladder:
    """Each pair of size and length counts once, with its best settings and the mean of their seeds."""
    best: dict[tuple[int, int], Arm] = {}
    for arm in result.arms:  # The best comes first.
        if arm.mean is None or not arm.parameters:
            continue
        known_lengths = [length for size, length in best if size == arm.parameters]
        if not any(math.isclose(length, arm.tokens, rel_tol=_SAME_LENGTH) for length in known_lengths):
            best[arm.parameters, arm.tokens] = arm
    states = {}
    for pair, arm in best.items():
        _, state = open_run(open_store(arm.run))
        states[pair] = state
    validation_texts = {state.plan.validation_text for state in states.values() if state.plan}
    if len(validation_texts) > 1 or result.metric != "loss":
        raise BadInputError(
            "The sweep cannot support a scaling law: its arms have different tokenizers or validation text.",
            "The default tokenizer follows the width, so set `tokenizer` in the config, and sweep again.",
        )
    points = [Point(size, length, arm.mean or 0) for (size, length), arm in best.items()]
    fitted = fit(points, resamples)
    largest = max(best, key=math.prod)
    return Ladder(fitted, states[largest], best[largest])


def size_for_budget(ladder: Ladder, budget: float | str) -> RunSize:
    """The compute-optimal run for a number of operations, or for a time such as "10h"."""
    notes = []
    try:
        operations = float(budget)
    except ValueError:
        operations = _operations_in(str(budget), ladder.largest)
        machine = ladder.largest.machine
        device = machine.device_name if machine else "its machine"
        notes.append(
            f"The time is counted in steps, at the pace of {ladder.arm.name} on {device}. "
            "A larger model usually does more operations a second."
        )
    least = min(point.operations for point in ladder.fit.points)
    if not least <= operations < _MAX_OPERATIONS:
        raise BadInputError(
            f"{budget} is no budget, or is less than the smallest arm's {least:.2g} operations.",
            "Give operations, as in 1e18, or a time with its unit, as in 10h.",
        )
    parameters = ladder.fit.law.best_parameters(operations)
    tokens = operations / OPERATIONS_PER_PARAMETER / parameters
    return RunSize(parameters, tokens, notes, ladder.fit.parameters_interval(operations))


def _operations_in(duration: str, state: RunState) -> float:
    """The operations that a run does in that time. Gives NaN for text that is not a duration."""
    try:
        seconds = parse_duration(duration)
    except ValueError:
        return math.nan
    tokens_per_second = state.vitals.speed.latest if state.vitals else 0
    return seconds * OPERATIONS_PER_PARAMETER * (state.parameters or 0) * tokens_per_second


def size_of_target(
    ladder: Ladder, sweep: Sweep, target: str | None, overrides: Mapping[str, Any], *, trust_code: bool
) -> RunSize:
    """The run that a config describes. Without a `target`, that is the sweep's own config with `overrides`."""
    from ...model.network.build import build_network
    from ..setup.trust import network_source

    arm_config = ladder.largest.config
    plan = ladder.largest.plan
    assert plan
    if target is None or run_of(target, overrides).url == sweep.store.url:
        # The sweep's own config names the sweep as its run.
        opened = sweep.draft({}, overrides)
    else:
        opened = open_target(target, overrides)
    config = opened.config
    if config.tokenizer != arm_config.tokenizer:
        raise BadInputError(
            "The target has another tokenizer than the sweep, so their losses do not compare.",
            "Set `tokenizer` to the sweep's.",
        )
    notes = []
    if config.data.train != arm_config.data.train or config.data.validation != arm_config.data.validation:
        notes.append("The target names other data than the sweep. The prediction is for the sweep's data.")
    source = network_source(opened, trust_code=trust_code, will_run=True)
    config = resolve(config, vocabulary=arm_config.model.vocab_size or 0, total_steps=1)
    parameters = build_network(config, "meta", source).parameter_count
    tokens = _training_tokens(config, plan.dataset.train_tokens, plan.words_per_token)
    return RunSize(parameters, tokens, notes)


def _training_tokens(config: Config, epoch_tokens: int, words_per_token: float | None) -> int:
    train = config.train
    if train.steps:
        return train.steps * with_batch(config).train.step_tokens
    if train.tokens:
        return round(train.tokens)
    if train.epochs:
        return round(train.epochs * epoch_tokens)
    return round((train.words or 0) / (words_per_token or 1))


def cautions(ladder: Ladder, size: RunSize) -> Iterator[str]:
    """Says where a run goes beyond what the arms have shown."""
    reach = size.operations / max(point.operations for point in ladder.fit.points)
    if reach > 1:
        yield (
            f"That is {reach:,.1f} times the largest arm's compute. "
            "The range covers noise and the law's errors on held-out arms, but the curve may bend more sharply."
        )
    plan = ladder.largest.plan
    epochs = size.tokens / plan.dataset.train_tokens if plan else 0
    if epochs > _MANY_EPOCHS:
        yield f"That is {epochs:,.0f} epochs of the sweep's data. The law assumes fresh tokens, so expect worse."
