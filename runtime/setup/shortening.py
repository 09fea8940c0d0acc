"""Moves the end of a run that has a deadline or a cap on its cost, and checks those limits when they are given.

session/limits.py decides where the run ends. That is applied here as the amendment that a person could have made: a new
length in the run's own unit, and if need be `train.schedule.anneal`. The plan keeps both, and the config keeps what was
asked for. So the run's config file still matches, and giving the same settings with --amend gives the same bits.
"""

import math
import time
from fractions import Fraction
from typing import NamedTuple

from ...core.config import Config
from ...core.config.recipe import Limits
from ...core.config.stages import descendants
from ...core.errors import BadInputError
from ...core.order.segments import epochs_after, epochs_at_share, tokens_after
from ...core.records import Decay
from ...data.dataset.manifest import Dataset, read_manifest
from ...model.training.schedule import decay_start, lr_multiplier, read_clock
from ...storage.run import layout
from ...storage.run.plan import Plan, Shortening
from ...storage.run.state import RunState
from ...storage.stages import read_stage_runs, whole_of
from ...storage.store import Store
from .amendments import Amended, trained_under, with_plan
from .effects import effects_of
from .planning import planned
from .retiming import Terms, retimed
from .target import Target

# A schedule that would decay for less than this share of the shortened run gets a straight line over that share.
_DECAY_SHARE = 0.2
# In its decay, a run takes up the schedule of its new length only if that moves the rate by less than this share.
_SMALL_JUMP = 0.05
# A rate that is this share of the peak below that schedule warms up again. For less, it just falls more slowly.
_RISE_WORTH_A_WARMUP = 0.25
# A length in epochs is recorded with this many digits, which tell the steps of any run apart.
_EPOCH_DIGITS = 12


class Ending(NamedTuple):
    """The step at which a run is to end, and why."""

    step: int
    cause: Limits
    """The one limit that ends it there. It is empty if the run has the length that was asked for."""
    limits: tuple[Limits, Limits]
    """The run's own limits, and those of the whole of which it is a stage."""
    is_hurried: bool = False
    """No margin is left, so even a few steps matter."""
    is_late: bool = False
    """The limit cannot be kept, and only the shortest decay is left."""


class OtherStages(NamedTuple):
    """What a stage must know of the others. For any other run it is empty."""

    limits: Limits = Limits()
    """The limits of the whole."""
    cost: float = 0.0
    unfinished: int = 0
    tokens_left: int = 0
    exports: int = 0
    """Number of targets that the unfinished ones export to."""
    longest_wait_seconds: float = 0.0
    needed_step: int = 0
    """Another stage starts from this step, so this one cannot end before it."""
    is_built_on: bool = False
    """Another stage has begun from this one, which can therefore no longer change."""


def now() -> float:
    """The clock by which limits are judged."""
    return time.time()


def other_stages(store: Store, state: RunState) -> OtherStages:
    whole = whole_of(store, state.is_stage)
    if not whole:
        return OtherStages()
    is_shortened = state.plan and state.plan.shortening
    if not (whole.stage.whole_limits or state.config.train.limits.any or is_shortened):
        return OtherStages()
    name = whole.stage.name
    runs = read_stage_runs(whole.store, whole.definition.stages)
    states = [run.state for other, run in runs.items() if other != name and run.state]
    unfinished = [other for other in states if not other.finished]
    return OtherStages(
        limits=Limits.model_validate(whole.stage.whole_limits),
        cost=sum(other.spending.cost or 0.0 for other in states),
        unfinished=len(unfinished),
        tokens_left=sum(_tokens_left(other) for other in unfinished),
        exports=sum(len(other.config.export) for other in unfinished),
        longest_wait_seconds=max((other.waits.longest_seconds for other in states), default=0.0),
        needed_step=max(whole.definition.steps_started_from(name), default=0),
        is_built_on=any(runs[later.name].has_begun for later in descendants(whole.definition.stages, name)),
    )


def _tokens_left(state: RunState) -> int:
    if not state.plan:
        return 0
    return tokens_after(state.plan.segments, state.plan.total_steps) - (state.latest.tokens if state.latest else 0)


def has_other_limits(store: Store, state: RunState, config: Config) -> bool:
    """Says whether a run was shortened under other limits than it has now. If it has finished, it may grow back."""
    shortening = state.plan.shortening if state.plan else None
    if not shortening:
        return False
    others = other_stages(store, state)
    return not others.is_built_on and shortening.limits != (config.train.limits, others.limits)


def check_limits(target: Target) -> None:
    """Refuses limits that the run cannot go by. One that has finished goes by none, unless it was shortened."""
    state = target.head.state
    if state and state.finished and state.plan and not state.plan.shortening:
        return
    known = [state.config.train.limits] if state else []
    whole = whole_of(target.store, is_stage=bool(target.stage_sha256))
    own = whole.stage.settings.get("train") if whole else None
    if isinstance(own, dict):  # A stage's deadline was set with the whole, which may be long before it is prepared.
        known.append(Limits.model_validate({"finish_by": own.get("finish_by")}))
    require_usable(target.config.train.limits, target.config, known)


def require_usable(limits: Limits, config: Config, known: list[Limits]) -> None:
    """A deadline that is among the `known` was accepted earlier, and may have passed since."""
    if limits.max_cost is not None and config.hardware.price_per_hour is None:
        raise BadInputError(
            f"train.max_cost is {limits.max_cost:g}, but this machine has no price.",
            "Set hardware.price_per_hour, in the same currency. Or lift the cap with train.max_cost: null.",
        )
    finish_by = limits.finish_by
    if finish_by and finish_by.timestamp() <= now() and all(finish_by != each.finish_by for each in known):
        raise BadInputError(
            f"train.finish_by is {finish_by.isoformat()}, which is in the past.",
            "Give a later time, or null for no deadline.",
        )


def ended_at(store: Store, state: RunState, ending: Ending) -> Amended:
    """Returns `state` with its end moved."""
    assert state.plan
    stored = Terms(state.config, state.plan)
    trained = trained_under(store, state.latest, stored) if state.latest else stored
    dataset = read_manifest(layout.data_store(store, state.config), state.plan.manifest)
    amended = with_plan(state, plan_ending_at(ending, stored, trained, state.step, dataset))
    return Amended(amended, effects_of(stored, amended, state.step, may_advise=False))


def plan_ending_at(ending: Ending, stored: Terms, trained: Terms, step: int, dataset: Dataset) -> Plan:
    """The rate goes on from `trained`, the terms of the last step, and has decayed fully by the new end."""
    config, plan = stored

    def plan_with(shortening: Shortening | None) -> Plan:
        _, new = planned(config, plan.replace(shortening=shortening), step, plan.manifest, dataset)
        return retimed(trained, Terms(config, new), step)

    if ending.step >= plan.asked_steps:
        return plan_with(None)
    shortening = Shortening(
        asked_steps=plan.asked_steps,
        length=_length_of(config, plan, ending.step),
        cause=ending.cause,
        limits=ending.limits,
        is_late=ending.is_late,
    )
    plain = plan_with(shortening)
    anneal = _anneal_for(config, plain, step, trained.lr_multiplier_after(step))
    return plan_with(shortening.replace(anneal=anneal)) if anneal else plain


def _length_of(config: Config, plan: Plan, step: int) -> dict[str, int | float]:
    """Gives the length in the run's own unit, since a run that is counted in epochs cuts its batches differently."""
    if config.train.steps:
        return {"steps": step}
    if config.train.tokens:
        return {"tokens": tokens_after(plan.segments, step)}
    # The middle of the last step is safe from rounding either way.
    middle = (epochs_after(plan.segments, step - 1) + epochs_after(plan.segments, step)) / 2
    offset = epochs_at_share(config, plan.segments, 1, Fraction(0))
    return {"epochs": float(f"{float(middle - offset):.{_EPOCH_DIGITS}g}")}


def _anneal_for(config: Config, plan: Plan, step: int, present_rate: float) -> Decay | None:
    """Returns the straight line that the rate is to follow, or None if the schedule of the new length will do."""
    schedule = config.train.schedule
    timeline = plan.timeline.replace(rewarmup=None)
    done, total = read_clock(timeline.rate, step, plan.total_steps)
    start = decay_start(schedule, total)
    if schedule.anneal:
        start = min(start, schedule.anneal.after_step)

    # A constant rate never decays, and a warm-up that was meant for a longer run may leave no time for it.
    anneal = None
    is_wsd = schedule.name == "wsd" and schedule.decay_ratio > 0
    least_share = min(_DECAY_SHARE, schedule.decay_ratio) if is_wsd else _DECAY_SHARE
    if start > math.ceil((1 - least_share) * total) or start >= total:
        start = math.floor((1 - _DECAY_SHARE) * total)
        anneal = Decay(after_step=start, from_ratio=lr_multiplier(schedule, start + 1, math.ceil(total)))

    rate = lr_multiplier(schedule, step + 1, plan.total_steps, timeline.replace(anneal=anneal))
    goes_on_smoothly = abs(rate - present_rate) <= _SMALL_JUMP * present_rate
    if done <= start or goes_on_smoothly or rate - present_rate > _RISE_WORTH_A_WARMUP:
        return anneal
    return Decay(after_step=math.floor(done), from_ratio=present_rate)


def describe(plan: Plan) -> str:
    """Returns the note of a decision's entry, with the settings that repeat it."""
    shortening = plan.shortening
    if not shortening:
        return f"The limits leave time for all {plan.total_steps:,} steps again."
    settings = [f"train.{key}={value}" for key, value in shortening.length.items()]
    if shortening.anneal:
        settings.append(f"train.schedule.anneal={shortening.anneal.model_dump_json()}")
    if shortening.is_late:
        cause = f"It is too late to keep {shortening.cause}, so only the shortest decay is left"
    else:
        cause = f"To keep {shortening.cause}, the run takes {plan.total_steps:,} of its {plan.asked_steps:,} steps"
    return f"{cause}: {' '.join(settings)}"
