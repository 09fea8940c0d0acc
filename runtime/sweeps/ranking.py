"""Ranks a sweep's arms, and says which differences mean something."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

from pydantic import Field

from ...core.config.recipe import LENGTH_KEYS
from ...core.errors import MilepostError
from ...core.records import Record, TaskScores
from ...core.text import parse_count
from ...monitoring.health import Finding
from ...monitoring.status import status_of
from ...storage.store.transfers import overlapped
from ...storage.sweeps import Values, read_pause
from .arm_status import Standing, metric_for, read_standings
from .definition import Sweep

# More of these is always better, so their best value is always at the edge.
_SCALE_KEYS = {*(f"train.{key}" for key in LENGTH_KEYS), "model.hidden", "model.layers", "model.ffn"}


class Arm(Record):
    name: str
    run: str
    settings: Values
    state: str
    """This is its run's state, or `new`, `diverged`, or `dropped` for one that the halving stopped."""
    step: int = 0
    tokens: int = 0
    parameters: int | None = None
    validation_loss: float | None = None
    bits_per_byte: float | None = None
    seconds: float = 0.0
    error: str | None = None
    health: tuple[Finding, ...] = ()
    tasks: TaskScores = Field(default_factory=dict)
    seeds: int = 0
    """This many complete arms have its settings, but for the seed."""
    mean: float | None = None
    """This is their mean score, by the sweep's metric."""
    spread: float | None = None
    """This is their standard deviation."""
    within_noise: bool | None = None
    """The seeds cannot tell it from the best. This is null for the best, and where no seed was varied."""

    def score(self, metric: str) -> float | None:
        return self.validation_loss if metric == "loss" else self.bits_per_byte


class SweepResult(Record):
    sweep: str
    metric: str
    """Arms are ranked by `loss`, or by `bits_per_byte` where their tokenizers differ."""
    arms: tuple[Arm, ...]
    """The best comes first."""
    notes: tuple[str, ...]
    complete: bool
    """No arm has any step left to train."""
    stopped: str | None = None
    """The call ended early for this reason, as in `Outcome.reason`. `bound` means that others hold the rest."""
    paused: bool = False
    """`milepost pause` has stopped the whole sweep, so a supervisor should not start it again."""
    error_code: int | None = None
    """This is the exit code of the error that kept an arm from training in this call."""


def rank(sweep: Sweep, errors: Mapping[str, MilepostError] | None = None) -> SweepResult:
    errors = errors or {}
    standings = read_standings(sweep, decide=False)
    metric = metric_for(standings)
    arms = list(overlapped(lambda it: _arm(it, errors.get(it.arm.name) or it.error), standings, at_once=8))
    arms = with_statistics(arms, metric)
    unfinished = [it.arm.name for it in standings if not it.is_done]
    return SweepResult(
        sweep=sweep.store.url,
        metric=metric,
        arms=tuple(arms),
        notes=(*_on_comparing(standings, metric), *notes_on(arms)),
        complete=not unfinished,
        paused=read_pause(sweep.store) is not None,
        # The lowest code is the most hopeful, so a supervisor goes on while a retry may help any arm.
        error_code=min((errors[name].exit_code for name in unfinished if name in errors), default=None),
    )


def _arm(standing: Standing, failure: MilepostError | None) -> Arm:
    state = standing.state
    error = str(failure) if failure else None
    arm = Arm(name=standing.arm.name, run=standing.store.url, settings=standing.arm.settings, state="new", error=error)
    if not state:
        return arm.replace(state="damaged" if standing.error else "new")
    status = status_of(standing.store, standing.head, state)
    ended_diverged = status.state == "complete" and any(it.kind == "diverged" for it in status.health)
    has_diverged = ended_diverged or (standing.has_diverged and status.state == "failed")
    return arm.replace(
        state="diverged" if has_diverged else "dropped" if standing.dropped_at else status.state,
        step=status.step,
        tokens=status.tokens,
        parameters=state.parameters,
        validation_loss=status.validation_loss,
        bits_per_byte=status.bits_per_byte,
        seconds=status.seconds.total,
        error=status.error or error,
        health=status.health,
        tasks=status.tasks,
    )


def recipe_of(arm: Arm) -> str:
    return json.dumps({key: value for key, value in arm.settings.items() if key != "seed"}, sort_keys=True)


def with_statistics(arms: Sequence[Arm], metric: str) -> list[Arm]:
    """Sorts them best first, with the seeds of one recipe together. An arm that has not finished follows all that have.

    The noise is pooled over all recipes, since two or three seeds say little about one.
    """
    scores: dict[str, list[float]] = {}
    for arm in arms:
        if arm.state == "complete" and (score := arm.score(metric)) is not None:
            scores.setdefault(recipe_of(arm), []).append(score)
    best = min(scores.values(), key=fmean, default=[])
    freedom = sum(len(each) - 1 for each in scores.values())
    squares = sum((score - fmean(each)) ** 2 for each in scores.values() for score in each)

    def described(arm: Arm) -> Arm:
        if arm.state != "complete" or not (own := scores.get(recipe_of(arm))):
            return arm
        arm = arm.replace(seeds=len(own), mean=fmean(own), spread=stdev(own) if len(own) > 1 else None)
        if not freedom or own is best:
            return arm
        from scipy.special import stdtrit  # Few sweeps need it, and it takes long to import.

        margin = stdtrit(freedom, 0.975) * math.sqrt(squares / freedom * (1 / len(own) + 1 / len(best)))
        return arm.replace(within_noise=bool(fmean(own) - fmean(best) <= margin))

    def place(arm: Arm) -> tuple[bool, bool, float, float]:
        score = math.inf if (own := arm.score(metric)) is None else own
        return arm.mean is None, arm.state in ("diverged", "failed"), -arm.step if arm.mean is None else arm.mean, score

    return sorted(map(described, arms), key=place)


def notes_on(ranked: Sequence[Arm]) -> Iterator[str]:
    done = [arm for arm in ranked if arm.mean is not None]
    if not done:
        return
    if close := list(
        {
            recipe_of(arm): re.sub(r",?\bseed=\d+", "", arm.name).strip(",")
            for arm in reversed(done)
            if arm.within_noise
        }.values()
    ):
        yield f"Within the seeds' noise of the best, at 95%: {', '.join(reversed(close))}."
    elif any(arm.within_noise is not None for arm in done):
        yield "The best is ahead of all the others by more than the seeds' noise, at 95%."
    elif len({recipe_of(arm) for arm in done}) > 1:
        yield "No seed was varied, so a small difference may be noise. To find out, add --vary seed=0,1."
    if all(arm.state in ("complete", "diverged", "dropped", "failed") for arm in ranked):
        yield from _on_edges(done[0], ranked)


def _on_edges(best: Arm, tried: Sequence[Arm]) -> Iterator[str]:
    for key in [key for key in best.settings if key != "seed" and key not in _SCALE_KEYS]:
        values = {number for arm in tried if (number := as_number(arm.settings.get(key))) is not None}
        own = as_number(best.settings[key])
        if len(values) > 1 and own and own in (min(values), max(values)):
            side, further = ("lowest", "lower") if own == min(values) else ("highest", "higher")
            yield f"The best {key}, {best.settings[key]}, is the {side} that was tried. Add a {further} one."


def as_number(value: object) -> float | None:
    if isinstance(value, str):
        try:
            return parse_count(value)
        except ValueError:
            return None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _on_comparing(standings: Sequence[Standing], metric: str) -> Iterator[str]:
    plans = [it.state.plan for it in standings if it.state and it.state.plan]
    if not all(plan.can_evaluate for plan in plans):
        yield "Arms for which no text was held out have no loss to be ranked by. Give data.validation a file."
    if metric != "loss":
        yield "The tokenizers differ, so the arms are ranked in bits per byte."
        if any(plan.tokenizer_sha256 is None for plan in plans):
            yield "Arms on tokens that were made elsewhere have no bits per byte, and come last. Set their `tokenizer`."
        limits = [(it.state.config.evaluate.tokens, it.state.plan) for it in standings if it.state and it.state.plan]
        if any(most != "all" and most < plan.dataset.validation_tokens for most, plan in limits):
            yield "They are scored on different stretches of the validation text. Set evaluate.tokens to all."
    corpora: dict[str, set[str]] = {}
    for state in (it.state for it in standings if it.state):
        if state.plan:
            key = state.config.model_dump_json(include={"data", "tokenizer"})
            corpora.setdefault(key, set()).add(state.plan.dataset.fingerprint)
    if any(len(fingerprints) > 1 for fingerprints in corpora.values()):
        yield "The corpus changed while arms were being added, so they did not all train on the same text."
    texts = {(plan.tokenizer_sha256, plan.validation_text) for plan in plans}
    if len(texts) > len({tokenizer for tokenizer, _ in texts}):
        yield "The arms are scored on different validation text, so the ranking is unfair. Set data.validation."


def table_of(result: SweepResult) -> list[tuple[str, ...]]:
    """Gives the ranking for people, with its header first."""

    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:.4f}"

    has_seeds = any(arm.spread is not None for arm in result.arms)
    has_loss = result.metric == "loss"  # Beside another tokenizer's, a loss per token would only mislead.
    rows = [("Rank", "Arm", "State", "Step", *["Loss"] * has_loss, "Bits per byte", *["Over seeds"] * has_seeds)]
    for place, arm in enumerate(result.arms, 1):
        mean = (
            figure(arm.mean)
            + f" ± {figure(arm.spread)}" * (arm.spread is not None)
            + " (noise)" * bool(arm.within_noise)
        )
        losses = *[figure(arm.validation_loss)] * has_loss, figure(arm.bits_per_byte)
        rows.append((str(place), arm.name, arm.state, f"{arm.step:,}", *losses, *[mean] * has_seeds))
    return rows
