"""What is wrong with a run, and what to try. Each finding is a pure function of what is stored."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from ...core.records import Record
from ...core.units import format_count, format_duration
from ..dataset.order import apportion, segment_of
from .goodput import LONGEST_SECONDS
from .retention import clear_difference
from .stability import DIVERGED_RISE, WINDOW_STEPS
from .state import Plan, RunState
from .vitals import Vitals

Kind = Literal["diverged", "guessing", "spike", "skipping", "overfitting", "repetition", "slow", "dying", "stalled"]

_SPIKE_WINDOWS, _DIVERGED_WINDOWS = 5, 3
_LEARNING_STEPS = 150
_SKIPPING_STEPS, _MANY_SKIPS = 100, 10
_MANY_EPOCHS = 8
_SPEED_SECONDS = 120
_MANY_DEATHS = 3
_MISSED_TICKS, _SHORTEST_STALL_SECONDS = 3, 600


class Finding(Record):
    kind: Kind
    message: str
    step: int = Field(0, exclude=True)
    """The trouble began about here."""
    episode: int = Field(0, exclude=True)
    """This changes when the same kind of trouble has ended and come again."""


class Activity(NamedTuple):
    """What only the store's clock and the heartbeat can tell."""

    held: bool = False
    interrupted: bool = False
    idle_seconds: float = 0.0
    """This long ago the run last advanced, or got its schedule."""
    tick_seconds: float | None = None


def findings(url: str, state: RunState, activity: Activity) -> tuple[Finding, ...]:
    found: list[Finding] = []
    if (plan := state.plan) and (vitals := state.vitals):
        # The first of these explains the others.
        found += filter(None, [next(_on_the_loss(state, plan, vitals), None) or _overfitting(vitals)])
        found += filter(None, [_skipping(state, vitals), _repetition(state, plan)])
    if not state.finished:
        found += filter(None, [_slow(state), _dying(state, activity), _stalled(url, state, activity)])
    return tuple(found)


def _on_the_loss(state: RunState, plan: Plan, vitals: Vitals) -> Iterator[Finding]:
    losses, stability = vitals.losses, vitals.stability
    uniform, guess, _ = state.scale
    began = losses.above_since or vitals.since_step + 1
    remedy = "Start again with a lower train.optimizer.lr"
    if healthy := state.last_healthy:
        remedy = f"Roll back to step {healthy.step:,}, and amend train.optimizer.lr to a lower value"

    def diverged(evidence: str, step: int = began) -> Finding:
        message = f"The loss has diverged: {evidence}. {remedy}."
        return Finding(kind="diverged", message=message, step=step)

    if stability.diverged_at:
        rise = f"it was {stability.level:.2f} up to step {stability.healthy_step:,}, and is {losses.recent:,.2f} now"
        yield diverged(rise, stability.healthy_step + 1)
    if state.phase == "failed" and state.diverged:
        remedy = "Skip those batches with `milepost rollback --skip-batches`, or lower train.optimizer.lr"
        yield diverged("too many steps in a row had to be skipped", state.step)
    if (recent := losses.recent) is None or losses.first is None or losses.count < WINDOW_STEPS // 2:
        return
    # Some networks start far above a blind guess, and come down.
    ceiling = max(uniform, losses.first) + 1
    if recent > ceiling:
        yield diverged(f"it is {recent:,.2f}, where a blind guess gives {uniform:.2f}")
    if losses.worst > ceiling and recent > guess:
        yield diverged(f"it reached {losses.worst:,.2f}, and at {recent:.2f} is still no better than guessing")
    if (best := losses.best) is None:
        return
    rise = f"it was {best:.2f} at step {losses.best_step:,}, and is {recent:.2f} now"
    if losses.windows_above >= _DIVERGED_WINDOWS and recent > best + max(DIVERGED_RISE, best / 2):
        yield diverged(rise)
    if losses.windows_above >= _SPIKE_WINDOWS:
        message = f"The loss rose at step {began:,} and has not recovered: {rise}. {remedy}, or skip those batches."
        yield Finding(kind="spike", message=message, step=began, episode=losses.best_step)
    if finding := _guessing(state, plan, vitals, recent, guess):
        yield finding


def _guessing(state: RunState, plan: Plan, vitals: Vitals, recent: float, guess: float) -> Finding | None:
    losses, schedule = vitals.losses, state.config.train.schedule
    warmup = schedule.warmup_steps or (schedule.warmup_ratio or 0) * plan.total_steps
    has_had_time = min(losses.count, state.step - warmup) >= _LEARNING_STEPS
    # A slow start that still gains may end well, so only its end is judged.
    has_stopped = state.trained or state.step - losses.best_step >= _LEARNING_STEPS // 2
    if has_had_time and has_stopped and min(recent, (losses.best or 0) + 2 * losses.noise) > guess:
        how = f"guessing by the tokens' frequency, which gives {guess:.2f}" if plan.unigram_loss else "a blind guess"
        message = (
            f"The loss is {recent:.2f} after {state.step:,} steps, which is no better than {how}. "
            "The learning rate is probably far too high or too low. Also look at the data, with `milepost batch`."
        )
        return Finding(kind="guessing", message=message, step=state.step)
    return None


def _overfitting(vitals: Vitals) -> Finding | None:
    if not (best := vitals.scores.best) or not (later := vitals.scores.since_best):
        return None
    margin = clear_difference(best.tokens)
    rises = [score.validation - best.validation for score in later]
    has_risen = (len(rises) == 2 and min(rises) > margin) or rises[-1] > 3 * margin
    if not has_risen or later[-1].training > best.training - max(0.05, vitals.losses.noise):
        return None
    message = (
        f"Validation loss has risen from {best.validation:.3f} at step {best.step:,} to {later[-1].validation:.3f}, "
        f"while training loss fell from {best.training:.2f} to {later[-1].training:.2f}: the model is memorising its "
        "data. Add data, train for fewer steps, or use RUN@best."
    )
    return Finding(kind="overfitting", message=message, step=best.step, episode=best.step)


def _skipping(state: RunState, vitals: Vitals) -> Finding | None:
    if len(skips := [step for step in vitals.skips if step > state.step - _SKIPPING_STEPS]) < _MANY_SKIPS:
        return None
    remedy = {"fp16 overflow": "Use bf16 or fp32"}.get(vitals.skip_reason, "Look at them with `milepost batch`")
    remedy = "Raise train.spike_sigmas" if vitals.skip_reason.endswith("spike") else remedy
    message = (
        f"{len(skips)} of the steps from {skips[0]:,} to {skips[-1]:,} were skipped ({vitals.skip_reason}), "
        f"and trained nothing. {remedy}, or lower train.optimizer.lr."
    )
    return Finding(kind="skipping", message=message, step=skips[0])


def _repetition(state: RunState, plan: Plan) -> Finding | None:
    """Epochs that the config asks for by name are meant."""
    config, segment = state.config, segment_of(plan.segments, state.step + 1)
    offsets = apportion(config.data.offset_tokens // segment.seq_len, segment.weights)  # This run never saw those.
    parts = zip(segment.positions_after(state.step), offsets, segment.epoch_rows, strict=True)
    epochs = [(taken - offset) / rows for taken, offset, rows in parts]
    asked = float(segment.epochs_after(plan.total_steps)) if config.train.epochs or config.train.words else 0.0
    if not state.step or max(epochs) <= max(_MANY_EPOCHS, 2 * asked):
        return None
    sources = config.data.parts[epochs.index(max(epochs))]
    name, remedy = (sources[0].path, "Lower its weight") if len(epochs) > 1 else ("The data", "Train for fewer steps")
    message = (
        f"{name} has been trained on {max(epochs):,.0f} times. Each repeat teaches less, and more is memorised. "
        f"{remedy}, or add data."
    )
    return Finding(kind="repetition", message=message, step=state.step)


def _slow(state: RunState) -> Finding | None:
    speed = state.vitals.speed if state.vitals else None
    if not speed or not speed.slow_since or min(speed.slow_seconds, speed.usual_seconds) < _SPEED_SECONDS:
        return None
    message = (
        f"Since step {speed.slow_since:,} it trains at {format_count(speed.latest)} tokens/s, where the same hardware "
        f"gave {format_count(speed.usual)}. Look for another process on the device, throttling or a slow store, "
        "or move to another machine."
    )
    return Finding(kind="slow", message=message, step=speed.slow_since, episode=speed.slow_since)


def _dying(state: RunState, activity: Activity) -> Finding | None:
    """Preparation keeps its work without a commit, so deaths count only after it."""
    if not state.plan or (deaths := state.unclean_stops + state.machine_faults + activity.interrupted) < _MANY_DEATHS:
        return None
    message = (
        f"{deaths} machines in a row have died with no commit after step {state.step:,}. They may be running out of "
        "host memory, or living for less than a start and a save take. Look at their logs, or use other machines."
    )
    return Finding(kind="dying", message=message, step=state.step, episode=state.advanced_slot)


def _stalled(url: str, state: RunState, activity: Activity) -> Finding | None:
    if activity.tick_seconds is None or state.is_left_alone or (activity.held and not state.plan):
        return None
    minutes = state.config.chunk.minutes
    chunk = activity.held * (LONGEST_SECONDS if minutes == "auto" else 60 * minutes)
    if activity.idle_seconds <= max(_MISSED_TICKS * activity.tick_seconds, _SHORTEST_STALL_SECONDS) + 2 * chunk:
        return None
    message = (
        f"It has a schedule, but has not advanced for {format_duration(activity.idle_seconds)}. Check that a worker is "
        f"up, and read the latest tick's log. If that is meant: milepost schedule {url} --off"
    )
    return Finding(kind="stalled", message=message, step=state.step, episode=state.advanced_slot)
