"""Plans a run for cards that this machine lacks: whether it fits, and the hours and money that it would take.

model/training/throughput.py estimates a step. A rented machine is also paid for while it tokenizes, starts, compiles,
saves, evaluates and redoes what a preemption has lost. Those times are assumptions, named below, until the run has
measured its own. The range goes from a fast step without preemptions to a slow one with many.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...core.cards import Rental
from ...core.config import Config
from ...core.errors import BadInputError, DoesNotFitError
from ...core.records import Machine
from ...core.text import format_bytes
from ...model.network.build import build_network
from ...model.network.interface import Network
from ...model.training import fp8, memory, throughput
from ...model.training.optimizer import optimizer_bytes
from ...monitoring.goodput import PRIOR_LIFE_SECONDS, expected_waste, mean_life_seconds
from ...storage.run.accounts import TimeSpent
from ...storage.run.state import RunState
from ..trainer.protocol import Measurement
from .estimates import CardPlan, Draft, RunPlan, TimeEstimate, estimate, plan_of_stages

HOUR_SECONDS = 3600

# A spot machine is taken to last this long. The range goes from one that is never lost to one that is lost hourly.
_LIFE_SECONDS = 4 * HOUR_SECONDS
_ENDLESS_LIFE_SECONDS = 1e12
# A new machine boots, installs Milepost and starts a trainer. It has no cache of compiled kernels.
_START_SECONDS = 120.0
_COMPILE_SECONDS = 60.0
# The speed from this machine to the store says nothing about that from a rented one.
_STORE_BYTES_PER_SECOND = 200e6
# A card comes with about eight cores. Beyond a few cards, reading the text and storing the tokens set the pace.
_TOKENIZED_PER_CARD_SECOND = 4e6
_MOST_TOKENIZED_PER_SECOND = 16e6
# Evaluation is a third of the arithmetic, but it is not compiled.
_EVALUATION_SPEEDUP = 2.0

# A step may be this many times slower or faster than its estimate. The first covers every published run that was
# checked. The second is for other cards, and the last for a speed that the run has measured on the same cards.
_CHECKED_SPREAD = 1.3
_UNCHECKED_SPREAD = 1.6
_MEASURED_SPREAD = 1.05
_CHECKED_CARDS = ("h100", "a100", "a100-40gb")


class Work(NamedTuple):
    """What is left to do of one run or stage."""

    config: Config
    """With its defaults resolved."""
    steps: int
    tokens_to_prepare: float
    validation_tokens: float


class _Estimated(NamedTuple):
    card: CardPlan
    step: Measurement | None
    """None if the run cannot train on the card."""


def estimate_step(network: Network, rental: Rental, total_steps: int) -> Measurement:
    """Returns estimates in the form of a measurement. Raises if the network cannot train on these cards."""
    config = network.config
    machine = throughput.machine_for(network, rental.card, rental.gpus, total_steps, PRIOR_LIFE_SECONDS)
    peak = memory.peak_bytes(network, machine)
    weights = sum(weight.nbytes for weight in network.parameters())
    optimizer, _ = optimizer_bytes(network, config.train.optimizer, machine.replace(processes=1, parallel=None))
    return Measurement(
        machine=machine,
        parameters=network.parameter_count,
        checkpoint_bytes=weights + optimizer + (weights if config.train.average else 0),
        peak_memory_bytes=peak,
        estimated_memory_bytes=peak,
        step_seconds=throughput.step_seconds(network, machine, rental.card),
        host_bytes_free=0,
        fp8_width=network.width if rental.card.capability >= fp8.CUDA_MIN_CAPABILITY else None,
    )


def estimate_time(
    work: Work, step: Measurement, life_seconds: float = _LIFE_SECONDS, upload_seconds: float = 0.0
) -> TimeEstimate:
    """`life_seconds` is the mean time between preemptions, and `upload_seconds` that of a save if it is known."""
    if not work.steps:
        return TimeEstimate()
    config = work.config
    steps = work.steps * step.step_seconds
    upload = upload_seconds or step.checkpoint_bytes / _STORE_BYTES_PER_SECOND
    scored = work.validation_tokens
    if config.evaluate.tokens != "all":
        scored = min(scored, config.evaluate.tokens)
    evaluation = scored / config.train.step_tokens * step.step_seconds / _EVALUATION_SPEEDUP

    # With this much time and no loss on record, the rules for chunks expect lives of `life_seconds`.
    state = RunState(
        config=config,
        time=TimeSpent(steps=life_seconds - PRIOR_LIFE_SECONDS),
        step_seconds=step.step_seconds,
        upload_seconds=upload,
        snapshot_seconds=0.0 if config.chunk.overlap else None,
        evaluation_seconds=evaluation,
    )
    chunks = steps * expected_waste(state, steps) + upload + evaluation
    if config.evaluate.every_steps:
        chunks += evaluation * (work.steps // config.evaluate.every_steps)

    start = _START_SECONDS + (_COMPILE_SECONDS if step.machine.compile else 0.0)
    preemptions = (steps + chunks) / life_seconds
    tokenized_per_second = min(_MOST_TOKENIZED_PER_SECOND, _TOKENIZED_PER_CARD_SECOND * step.machine.processes)
    return TimeEstimate(
        steps=steps,
        preparation=work.tokens_to_prepare / tokenized_per_second,
        start_up=start + preemptions * (start + upload),  # A restart also downloads the checkpoint.
        saves_and_lost_work=chunks,
    )


def validation_tokens(config: Config, training_tokens: float) -> float:
    """Sources of validation text are not sized, so they count as enough for any `evaluate.tokens` that is usual."""
    if config.data.validation_sources:
        return 1e6 if config.evaluate.tokens == "all" else config.evaluate.tokens
    return config.data.validation_share * training_tokens


def plan_for_rentals(url: str, drafts: dict[str | None, Draft], rentals: Sequence[Rental]) -> RunPlan:
    """Compares the cards, and gives the whole plan for the best. `drafts` has the stages by name, or one under None."""
    networks = [build_network(draft.config, "meta", draft.network_source) for draft in drafts.values()]
    options = []
    for rental in rentals:
        stages = [_on_rental(draft, network, rental) for draft, network in zip(drafts.values(), networks, strict=True)]
        options.append((_sum_of([stage.card for stage in stages]), stages))
    options.sort(key=lambda option: _rank(option[0]))

    best, stages = options[0]
    if best.problem:
        cause, _, remedy = best.problem.partition("\n")
        others = " No other card that was named will do." if len(options) > 1 else ""
        raise BadInputError(cause + others, remedy)
    plans = [
        _plan(draft, stage).replace(name=name) for (name, draft), stage in zip(drafts.items(), stages, strict=True)
    ]
    plan = plans[0]
    if None not in drafts:
        plan = plan_of_stages(url, plans)
        shared_limit = next(iter(drafts.values())).whole_max_cost
        plan = plan.replace(warnings=(*plan.warnings, *_cost_warnings(best, drafts.values(), shared_limit)))
    return plan.replace(cost=best.cost, cost_range=best.cost_range, cards=tuple(card for card, _ in options))


def _rank(card: CardPlan) -> tuple[bool, bool, float, float]:
    """The cheapest comes first, then the cards without a price by their hours, then those that do not fit."""
    return not card.fits, card.cost is None, card.cost or 0.0, card.hours or -card.memory_bytes


def _on_rental(draft: Draft, network: Network, rental: Rental) -> _Estimated:
    price = rental.price_per_hour
    card = CardPlan(gpu=rental.card.name, gpus=rental.gpus, memory_bytes=rental.card.memory_bytes, price_per_hour=price)
    try:
        step = estimate_step(network, rental, draft.steps)
    except (BadInputError, DoesNotFitError) as error:
        lacks_fp8 = not isinstance(error, DoesNotFitError)
        return _Estimated(card.replace(fits=False, lacks_fp8=lacks_fp8, problem=f"{error.cause}\n{error.remedy}"), None)

    state = draft.state
    is_measured = _has_measured(state, draft.config, step.machine)
    if is_measured:
        assert state.machine
        step = step._replace(machine=state.machine, step_seconds=state.step_seconds)
        spread = _MEASURED_SPREAD
    elif rental.card.name in _CHECKED_CARDS and network.width and rental.gpus <= throughput.CARDS_PER_MACHINE:
        spread = _CHECKED_SPREAD
    else:
        spread = _UNCHECKED_SPREAD

    tokens = sum(draft.data.part_tokens)
    steps = max(0, draft.steps - state.step)
    work = Work(draft.config, steps, 0 if draft.data.manifest else tokens, validation_tokens(draft.config, tokens))
    life = mean_life_seconds(state) if is_measured and state.lost_at else _LIFE_SECONDS
    upload = state.upload_seconds if is_measured else 0.0
    time = estimate_time(work, step, life, upload)
    least = estimate_time(work, step._replace(step_seconds=step.step_seconds / spread), _ENDLESS_LIFE_SECONDS, upload)
    slow = step._replace(step_seconds=step.step_seconds * spread)
    most = estimate_time(work, slow, min(life, PRIOR_LIFE_SECONDS), upload)
    card = card.replace(machine=step.machine, peak_memory_bytes=step.peak_memory_bytes, speed_is_measured=is_measured)
    return _Estimated(_with_time(card, time, (least.total / HOUR_SECONDS, most.total / HOUR_SECONDS)), step)


def _has_measured(state: RunState, config: Config, machine: Machine) -> bool:
    """Says whether the run's latest steps were of this shape, and on such a machine."""
    if not (state.machine and state.step_seconds) or state.config.train.batch_tokens != config.train.batch_tokens:
        return False
    fields = ("device_name", "processes", "precision", "seq_len", "compile")
    return all(getattr(state.machine, field) == getattr(machine, field) for field in fields)


def _with_time(card: CardPlan, time: TimeEstimate, hours_range: tuple[float, float]) -> CardPlan:
    hours = time.total / HOUR_SECONDS
    card = card.replace(time=time, hours=hours, hours_range=hours_range)
    price = card.price_per_hour
    if price is None:
        return card
    return card.replace(cost=price * hours, cost_range=(price * hours_range[0], price * hours_range[1]))


def _sum_of(stages: Sequence[CardPlan]) -> CardPlan:
    """The machine that is shown is that of the longest stage."""
    for stage in stages:
        if not stage.fits:
            return stage
    times = [stage.time for stage in stages if stage.time]
    time = TimeEstimate(**{kind: sum(getattr(each, kind) for each in times) for kind in TimeEstimate.model_fields})
    least, most = map(sum, zip(*(stage.hours_range for stage in stages if stage.hours_range), strict=True))
    longest = max(stages, key=lambda stage: stage.hours or 0)
    peak = max(stage.peak_memory_bytes or 0 for stage in stages)
    return _with_time(longest.replace(peak_memory_bytes=peak), time, (least, most))


def _cost_warnings(card: CardPlan, drafts: Iterable[Draft], max_cost: float | None) -> list[str]:
    spent = sum(draft.state.spending.cost or 0 for draft in drafts)
    if max_cost and card.cost and card.cost + spent > max_cost:
        return [f"The run is likely to cost more than train.max_cost ({max_cost:g}), and so to shorten itself."]
    return []


def _plan(draft: Draft, estimated: _Estimated) -> RunPlan:
    card, step = estimated
    assert step
    # The store was tried from here, so its speed and its room are not those that the rented machine will find.
    store = draft.store.replace(upload_bytes_per_second=None, free_bytes=None)
    plan = estimate(draft._replace(store=store), step)
    warnings = list(plan.warnings)
    if draft.config.model.factory:
        warnings.append("The estimate takes this network for a transformer of its size, and may be far off.")
    if card.gpus > throughput.CARDS_PER_MACHINE:
        speed = format_bytes(throughput.NETWORK_GB_PER_SECOND * 1e9)
        warnings.append(f"{card.gpus} cards are several machines. The estimate takes them to be joined by {speed}/s.")
    warnings += _cost_warnings(card, [draft], draft.config.train.max_cost)
    rows = draft.config.train.step_tokens // step.machine.seq_len
    if rows < card.gpus:
        warnings.append(f"A step has only {rows} rows for {card.gpus} cards. Raise train.batch_tokens, or rent fewer.")
    return plan.replace(cost=card.cost, cost_range=card.cost_range, cards=(card,), warnings=tuple(warnings))
