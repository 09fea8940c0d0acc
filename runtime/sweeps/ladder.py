"""The arms of a sweep as points for a scaling law."""

import math
from typing import NamedTuple

from ...core.errors import BadInputError
from ...storage.run.ledger import open_run
from ...storage.run.state import RunState
from ...storage.store import open_store
from .ranking import Arm, SweepResult
from .scaling import RESAMPLES, Fit, Point, fit, fit_law


class Ladder(NamedTuple):
    fit: Fit
    largest: RunState
    """This is the arm with the most operations, which is the most like a large run."""
    arm: Arm

    @property
    def backtest(self) -> float:
        """A law that has not seen the largest arm misses it by this share."""
        *rest, last = sorted(self.fit.points, key=lambda point: point.operations)
        return float(fit_law(rest).loss(last.parameters, last.tokens) / last.loss - 1)


def ladder_of(result: SweepResult, resamples: int = RESAMPLES) -> Ladder:
    """Each pair of size and length counts once, with its best settings and the mean of their seeds."""
    best: dict[tuple[int, int], Arm] = {}
    for arm in result.arms:
        # One length comes to slightly different tokens under each size of batch.
        is_known = any(
            size == arm.parameters and math.isclose(length, arm.tokens, rel_tol=0.05) for size, length in best
        )
        if arm.mean is not None and arm.parameters and not is_known:
            best[arm.parameters, arm.tokens] = arm
    states = {pair: open_run(open_store(arm.run))[1] for pair, arm in best.items()}
    if len({state.plan.validation_text for state in states.values() if state.plan}) > 1 or result.metric != "loss":
        raise BadInputError(
            "The sweep cannot support a scaling law: its arms have different tokenizers or validation text.",
            "The default tokenizer follows the width, so set `tokenizer` in the config, and sweep again.",
        )
    found = fit([Point(*pair, arm.mean or 0) for pair, arm in best.items()], resamples)
    largest = max(best, key=lambda pair: pair[0] * pair[1])
    return Ladder(found, states[largest], best[largest])
