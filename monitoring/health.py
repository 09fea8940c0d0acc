"""Health rules: what is wrong with a run, and what to try.

Each rule is a pure function that returns a `Finding` or None, and `findings` lists them all. The rules read only the
newest ledger entry, with its summary (storage/run/health_summary.py), and the run's `Activity`. So they cost no further
requests, and cannot see uncommitted steps. They only report: that summary decides whether a run stops for a divergence.
"""

import zlib
from typing import Literal, NamedTuple

from pydantic import Field

from ..core.order.mixture import epochs_by_part
from ..core.order.segments import segment_of
from ..core.records import Record
from ..core.text import format_count, format_duration
from ..storage.run.health_summary import CLEAR_EXCESS, FEWEST_JUDGED_STEPS, HealthSummary, Losses, Scale, large_rise
from ..storage.run.plan import Plan
from ..storage.run.retention import validation_noise_margin
from ..storage.run.state import RunState
from .goodput import LONGEST_SECONDS

Kind = Literal[
    "diverged", "guessing", "spike", "skipping", "overfitting", "repetition", "slow", "dying", "stalled", "shortened"
]

# The loss must stay above its best for this many windows. A large rise is reported sooner than a small one.
_SPIKE_WINDOWS = 5
_DIVERGED_WINDOWS = 3
# This many steps after the warm-up, a sound run does better than guessing.
_LEARNING_STEPS = 150
# A skipped step now and then is normal. A tenth of the latest steps is not.
_SKIPPING_STEPS = 100
_MANY_SKIPS = 10
# A single evaluation shows overfitting only if it is this many times further above the best than two must be.
_LONE_RISE_MARGINS = 3
# If the training loss has fallen by less than this, a rise in the validation loss has some other cause.
_SMALLEST_TRAINING_GAIN = 0.05
# The first few repeats of a text are nearly as good as new text. By this many, they teach little.
_MANY_EPOCHS = 8
# Both the usual speed and the slow one must have lasted this long, so that a hiccup is not reported.
_SPEED_SECONDS = 120
# One or two machines that die before a commit may be bad luck.
_MANY_DEATHS = 3
# A schedule may miss a tick or two, and a start can take minutes however short its ticks are.
_MISSED_TICKS = 3
_SHORTEST_STALL_SECONDS = 600
# A live holder commits only at the end of a chunk, so it gets this many chunks more.
_STALL_CHUNKS = 2


class Finding(Record):
    kind: Kind
    message: str
    step: int = Field(0, exclude=True)
    """The step at which the trouble began, roughly."""
    episode: int = Field(0, exclude=True)
    """Changes when the same kind of trouble has ended and come again, so that it is alerted again."""


class Activity(NamedTuple):
    """What the ledger cannot tell, because it takes the heartbeat and the store's clock."""

    held: bool = False
    """A live process holds the run."""
    interrupted: bool = False
    """The holder died without releasing the run."""
    idle_seconds: float = 0.0
    """Time since the run last advanced, or got its schedule."""
    tick_seconds: float | None = None
    """The longest time between two ticks of the run's schedule. None without a schedule."""


def findings(url: str, state: RunState, activity: Activity) -> tuple[Finding, ...]:
    found: list[Finding | None] = []
    plan = state.plan
    vitals = state.vitals
    if plan and vitals:
        # Of the findings about the loss only the first is reported, since it explains the others.
        found.append(
            _diverged(state, vitals) or _spike(state, vitals) or _guessing(state, plan, vitals) or _overfitting(vitals)
        )
        found.append(_skipping(state, vitals))
        found.append(_repetition(state, plan))
    if plan:
        found.append(_shortened(state, plan))
    if not state.finished:
        found.append(_slow(state))
        found.append(_dying(state, activity))
        found.append(_stalled(url, state, activity))
    return tuple(finding for finding in found if finding)


def _recent_loss(losses: Losses) -> float | None:
    """Returns the median of the latest steps, or None if they are too few to judge."""
    if losses.first is None or losses.count < FEWEST_JUDGED_STEPS:
        return None
    return losses.recent


def _rise_began_at(vitals: HealthSummary) -> int:
    return vitals.losses.above_since or vitals.since_step + 1


def _describe_rise(losses: Losses) -> str:
    return f"it was {losses.best:.2f} at step {losses.best_step:,}, and is {losses.recent:.2f} now"


def _lower_the_rate(state: RunState) -> str:
    if state.vitals and state.recovers_from(state.vitals):
        return "If it diverges for good, the run goes back by itself. To act sooner, roll back and lower the rate"
    healthy = state.last_healthy
    if healthy:
        return f"Roll back to step {healthy.step:,}, and amend train.optimizer.lr to a lower value"
    return "Start again with a lower train.optimizer.lr"


def _diverged(state: RunState, vitals: HealthSummary) -> Finding | None:
    stability = vitals.stability
    remedy = _lower_the_rate(state)
    evidence: str | None
    if stability.diverged_at:
        recent = vitals.losses.recent
        evidence = f"it was {stability.level:.2f} up to step {stability.healthy_step:,}, and is {recent:,.2f} now"
        step = stability.healthy_step + 1
    elif state.phase == "failed" and state.diverged:
        evidence = "too many steps in a row had to be skipped"
        remedy = "Skip those batches with `milepost rollback --skip-batches`, or lower train.optimizer.lr"
        step = state.step
    else:
        evidence = _early_sign_of_divergence(vitals.losses, state.scale)
        step = _rise_began_at(vitals)
    if evidence is None:
        return None
    return Finding(kind="diverged", message=f"The loss has diverged: {evidence}. {remedy}.", step=step)


def _early_sign_of_divergence(losses: Losses, scale: Scale) -> str | None:
    """Describes a loss that is bad enough to report before it counts as a divergence."""
    recent = _recent_loss(losses)
    if recent is None or losses.first is None:
        return None
    # Some networks start far above a blind guess, and come down.
    ceiling = max(scale.blind_loss, losses.first) + CLEAR_EXCESS
    if recent > ceiling:
        return f"it is {recent:,.2f}, where a blind guess gives {scale.blind_loss:.2f}"
    if losses.worst > ceiling and recent > scale.guessing_loss:
        return f"it reached {losses.worst:,.2f}, and at {recent:.2f} is still no better than guessing"
    best = losses.best
    if best is not None and losses.windows_above >= _DIVERGED_WINDOWS and recent > best + large_rise(best):
        return _describe_rise(losses)
    return None


def _spike(state: RunState, vitals: HealthSummary) -> Finding | None:
    losses = vitals.losses
    if _recent_loss(losses) is None or losses.best is None or losses.windows_above < _SPIKE_WINDOWS:
        return None
    began = _rise_began_at(vitals)
    message = (
        f"The loss rose at step {began:,} and has not recovered: {_describe_rise(losses)}. "
        f"{_lower_the_rate(state)}, or skip those batches."
    )
    return Finding(kind="spike", message=message, step=began, episode=losses.best_step)


def _guessing(state: RunState, plan: Plan, vitals: HealthSummary) -> Finding | None:
    """Finds a run that has never learned more than the frequency of each token."""
    losses = vitals.losses
    recent = _recent_loss(losses)
    if recent is None or losses.best is None:
        return None
    schedule = state.config.train.schedule
    warmup = schedule.warmup_steps or (schedule.warmup_ratio or 0) * plan.total_steps
    has_had_time = min(losses.count, state.step - warmup) >= _LEARNING_STEPS
    # A slow start that is still improving may end well, so it is judged only when it levels off or ends.
    has_levelled_off = state.trained or state.step - losses.best_step >= _LEARNING_STEPS // 2
    # The lowest of very many windows is about two deviations below their usual level.
    level = min(recent, losses.best + 2 * losses.noise)
    guess = state.scale.guessing_loss
    if not (has_had_time and has_levelled_off and level > guess):
        return None
    how = f"guessing by the tokens' frequency, which gives {guess:.2f}" if plan.unigram_loss else "a blind guess"
    message = (
        f"The loss is {recent:.2f} after {state.step:,} steps, which is no better than {how}. "
        "The learning rate is probably far too high or too low. Also look at the data, with `milepost batch`."
    )
    return Finding(kind="guessing", message=message, step=state.step)


def _overfitting(vitals: HealthSummary) -> Finding | None:
    """Finds a validation loss that rises while the training loss falls."""
    best = vitals.scores.best
    later = vitals.scores.since_best
    if not best or not later:
        return None
    latest = later[-1]
    margin = validation_noise_margin(best.tokens)
    rises = [score.validation - best.validation for score in later]
    has_risen_twice = len(rises) == 2 and min(rises) > margin
    has_risen_far = rises[-1] > _LONE_RISE_MARGINS * margin
    if not (has_risen_twice or has_risen_far):
        return None
    if latest.training > best.training - max(_SMALLEST_TRAINING_GAIN, vitals.losses.noise):
        return None
    message = (
        f"Validation loss has risen from {best.validation:.3f} at step {best.step:,} to {latest.validation:.3f}, "
        f"while training loss fell from {best.training:.2f} to {latest.training:.2f}: the model is memorising its "
        "data. Add data, train for fewer steps, or use RUN@best."
    )
    return Finding(kind="overfitting", message=message, step=best.step, episode=best.step)


def _skipping(state: RunState, vitals: HealthSummary) -> Finding | None:
    skips = [step for step in vitals.skips if step > state.step - _SKIPPING_STEPS]
    if len(skips) < _MANY_SKIPS:
        return None
    if vitals.skip_reason.endswith("spike"):
        remedy = "Raise train.spike_sigmas"
    elif vitals.skip_reason == "fp16 overflow":
        remedy = "Use bf16 or fp32"
    else:
        remedy = "Look at them with `milepost batch`"
    message = (
        f"{len(skips)} of the steps from {skips[0]:,} to {skips[-1]:,} were skipped ({vitals.skip_reason}), "
        f"and trained nothing. {remedy}, or lower train.optimizer.lr."
    )
    return Finding(kind="skipping", message=message, step=skips[0])


def _repetition(state: RunState, plan: Plan) -> Finding | None:
    """Finds a source that has been trained on many times, unless the config asks for about that many epochs."""
    config = state.config
    segment = segment_of(plan.segments, state.step + 1)
    epochs = epochs_by_part(config.data, plan.segments, state.step)
    most_epochs = max(epochs)

    asked_epochs = 0.0
    if config.train.epochs or config.train.words:
        asked_epochs = float(segment.epochs_after(plan.total_steps))
    if not state.step or most_epochs <= max(_MANY_EPOCHS, 2 * asked_epochs):
        return None

    if len(epochs) > 1:
        name = config.data.parts[epochs.index(most_epochs)][0].path
        remedy = "Lower its weight"
    else:
        name = "The data"
        remedy = "Train for fewer steps"
    message = (
        f"{name} has been trained on {most_epochs:,.0f} times. Each repeat teaches less, and more is memorised. "
        f"{remedy}, or add data."
    )
    return Finding(kind="repetition", message=message, step=state.step)


def _shortened(state: RunState, plan: Plan) -> Finding | None:
    shortening = plan.shortening
    if not shortening:
        return None
    length = f"{plan.total_steps:,} of its {shortening.asked_steps:,} steps"
    if shortening.is_late:
        message = f"It was too late to keep {shortening.cause}, so the run ends after the shortest decay, at {length}."
    else:
        message = f"To keep {shortening.cause}, the run is shortened to {length}."
    message += " Raise the limit, or set it to null, and the run grows back."
    # The end moves a little at many commits. That is news only under another limit, or once the run is late.
    episode = zlib.crc32(f"{shortening.cause} {shortening.is_late}".encode())
    return Finding(kind="shortened", message=message, step=state.step, episode=episode)


def _slow(state: RunState) -> Finding | None:
    if not state.vitals:
        return None
    speed = state.vitals.speed
    if not speed.slow_since or min(speed.slow_seconds, speed.usual_seconds) < _SPEED_SECONDS:
        return None
    message = (
        f"Since step {speed.slow_since:,} it trains at {format_count(speed.latest)} tokens/s, where the same hardware "
        f"gave {format_count(speed.usual)}. Look for another process on the device, throttling or a slow store, "
        "or move to another machine."
    )
    return Finding(kind="slow", message=message, step=speed.slow_since, episode=speed.slow_since)


def _dying(state: RunState, activity: Activity) -> Finding | None:
    if not state.plan:  # Preparing the data keeps its work without a commit, so deaths count only after that.
        return None
    deaths = state.unclean_stops + state.machine_faults
    if activity.interrupted:  # The ledger counts this death only at the next claim.
        deaths += 1
    if deaths < _MANY_DEATHS:
        return None
    message = (
        f"{deaths} machines in a row have died with no commit after step {state.step:,}. They may be running out of "
        "host memory, or living for less than a start and a save take. Look at their logs, or use other machines."
    )
    return Finding(kind="dying", message=message, step=state.step, episode=state.advanced_slot)


def _stalled(url: str, state: RunState, activity: Activity) -> Finding | None:
    """Finds a scheduled run that has stopped advancing."""
    is_preparing = activity.held and not state.plan
    if activity.tick_seconds is None or state.is_left_alone or is_preparing:
        return None
    allowed_seconds = max(_MISSED_TICKS * activity.tick_seconds, _SHORTEST_STALL_SECONDS)
    if activity.held:
        minutes = state.config.chunk.minutes
        chunk_seconds = LONGEST_SECONDS if minutes == "auto" else 60 * minutes
        allowed_seconds += _STALL_CHUNKS * chunk_seconds
    if activity.idle_seconds <= allowed_seconds:
        return None
    message = (
        f"It has a schedule, but has not advanced for {format_duration(activity.idle_seconds)}. Check that a worker is "
        f"up, and read the latest tick's log. If that is meant: milepost schedule {url} --off"
    )
    return Finding(kind="stalled", message=message, step=state.step, episode=state.advanced_slot)
