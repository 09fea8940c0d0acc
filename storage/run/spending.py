"""What a run has cost, and how long it still needs."""

from .state import RunState


def spent(state: RunState, *, preempted: bool = False, **seconds: float) -> RunState:
    """Adds time, at the price of the machine that holds the run. With `preempted`, all of it was lost to that."""
    if not state.plan:  # Until then the time goes into tokens, which a kill does not undo.
        seconds, preempted = {"preparation": sum(seconds.values())}, False
    claim, total, spending = state.claim, sum(seconds.values()), state.spending
    price = claim.price_per_hour if claim else None
    lost = total if preempted else seconds.get("start_up", 0.0) * bool(claim and claim.follows_preemption)
    spending = spending.replace(preempted_seconds=spending.preempted_seconds + lost)
    if price is not None:
        spending = spending.replace(
            cost=(spending.cost or 0.0) + total * price / 3600,
            preempted_cost=spending.preempted_cost + lost * price / 3600,
            priced_seconds=spending.priced_seconds + total,
        )
    return state.replace(time=state.time.plus(**seconds), spending=spending)


def overhead(state: RunState) -> float:
    """Returns the seconds that come on top of each second of steps.

    Preparation, the first start and a rollback do not come again, so they are left out.
    """
    time = state.time
    restarts = time.start_up * (1 - 1 / max(1, state.starts))
    preempted = min(time.redone, state.spending.preempted_seconds)
    # Steps that a rollback undid had their saves and evaluations too.
    trained = time.steps + time.redone - preempted
    return (time.saving + time.evaluation + restarts + preempted) / trained if trained else 0.0


def seconds_left(state: RunState, step: int) -> float | None:
    """Estimates the machine time that is needed after `step`. It is None until a chunk has been timed."""
    if not state.plan:
        return None
    if (steps := state.plan.total_steps - step) <= 0:
        return 0.0
    rate = state.vitals.speed.latest if state.vitals else 0.0
    step_seconds = state.config.train.step_tokens / rate if rate else state.step_seconds
    return steps * step_seconds * (1 + overhead(state)) if step_seconds else None
