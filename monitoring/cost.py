"""What a run has cost in time and money, and how long it still needs.

Time is booked by kind (steps, saving, evaluation and so on) into the run's state, at the price of the machine that
holds the run then. Time on a machine without a price adds no cost, so the cost may cover only part of a run.
"""

from ..storage.run.state import RunState

_HOUR_SECONDS = 3600


def spent(state: RunState, *, preempted: bool = False, **seconds: float) -> RunState:
    """Books `seconds`, whose keys are fields of `TimeSpent`. With `preempted`, all of it was lost to a preemption."""
    if not state.plan:
        # Until there is a plan, all time goes into preparing tokens, and a kill does not undo that work.
        seconds = {"preparation": sum(seconds.values())}
        preempted = False
    claim = state.claim
    total = sum(seconds.values())
    if preempted:
        lost = total
    elif claim and claim.follows_preemption:
        lost = seconds.get("start_up", 0.0)
    else:
        lost = 0.0

    spending = state.spending.replace(preempted_seconds=state.spending.preempted_seconds + lost)
    cost = price_of(state, total)
    if cost is not None:
        spending = spending.replace(
            cost=(spending.cost or 0.0) + cost,
            preempted_cost=spending.preempted_cost + (price_of(state, lost) or 0.0),
            priced_seconds=spending.priced_seconds + total,
        )
    return state.replace(time=state.time.plus(**seconds), spending=spending)


def price_of(state: RunState, seconds: float) -> float | None:
    """Returns what that time costs on the machine that holds the run, or None if it has no price."""
    price = state.claim.price_per_hour if state.claim else None
    return None if price is None else seconds * price / _HOUR_SECONDS


def trained_seconds(state: RunState) -> float:
    """Returns the time of the steps that were committed. Those that a rollback undid had their overheads too."""
    time = state.time
    return time.steps + time.redone - min(time.redone, state.spending.preempted_seconds)


def overhead(state: RunState) -> float:
    """Returns the seconds that come on top of each second of steps.

    Preparation, the first start and a rollback do not come again, so they are left out.
    """
    time = state.time
    restarts = time.start_up * (1 - 1 / max(1, state.starts))
    preempted = min(time.redone, state.spending.preempted_seconds)
    trained = trained_seconds(state)
    if not trained:
        return 0.0
    return (time.saving + time.evaluation + restarts + preempted) / trained


def seconds_left(state: RunState, step: int) -> float | None:
    """Estimates the machine time that is needed after `step`. Returns None until a chunk has been timed."""
    if not state.plan:
        return None
    steps_left = state.plan.total_steps - step
    if steps_left <= 0:
        return 0.0
    step_seconds = state.step_seconds
    if state.vitals and state.vitals.speed.latest:
        step_seconds = state.config.train.step_tokens / state.vitals.speed.latest
    if not step_seconds:
        return None
    return steps_left * step_seconds * (1 + overhead(state))
