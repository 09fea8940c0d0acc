"""The share of a run's time that ends up in committed steps, and the length of chunk that makes it largest."""

import math
from collections.abc import Iterator

from ...core.records import Record
from ...core.units import format_duration
from .state import RunState

SHORTEST_SECONDS, LONGEST_SECONDS = 60.0, 3600.0

PRIOR_LIFE_SECONDS = 3600.0  # This counts as one life. It is short, since short chunks waste less than long ones.
_REMEMBERED_LIVES = 8
_OVERLAP_MARGIN = 1.25
_COPY_SHARE = 0.02  # A copy to host memory runs at some gigabytes a second, and an upload at a fiftieth of that.
WORTHWHILE_GAIN = 0.01


class Advice(Record):
    change: str
    gain: float
    """Goodput would rise by about this much."""


def with_lost_work(state: RunState) -> RunState:
    """Notes a kill or a fault. A stop that was announced in time loses nothing, so it ends no life."""
    return state.replace(lost_at=(*state.lost_at, state.time.total)[-_REMEMBERED_LIVES - 1 :])


def mean_life_seconds(state: RunState) -> float:
    """Estimates the mean time between failures from the latest lives, the present one and a prior."""
    since, *ends = state.lost_at if len(state.lost_at) > _REMEMBERED_LIVES else (0.0, *state.lost_at)
    return (PRIOR_LIFE_SECONDS + state.time.total - since) / (1 + len(ends))


def chunk_cost_seconds(state: RunState) -> float:
    """Returns the time for which the end of a chunk holds training up."""
    waits = state.upload_seconds if state.snapshot_seconds is None else state.snapshot_seconds
    return waits + (0.0 if state.config.evaluate.every_steps else state.evaluation_seconds)


def young_daly_seconds(cost: float, life: float) -> float:
    """Returns the training time between saves that wastes least, with Daly's terms of higher order."""
    share = cost / (2 * life)
    return life if share >= 1 else math.sqrt(2 * cost * life) * (1 + math.sqrt(share) / 3 + share / 9) - cost


def best_chunk_seconds(state: RunState) -> float:
    """Before a save has been measured, this is the shortest."""
    seconds = young_daly_seconds(chunk_cost_seconds(state), mean_life_seconds(state))
    if state.snapshot_seconds is not None:  # A shorter chunk would only wait for the upload before it.
        seconds = max(seconds, _OVERLAP_MARGIN * state.upload_seconds)
    return min(max(seconds, SHORTEST_SECONDS), LONGEST_SECONDS)


def overlap_gain(state: RunState, training_seconds: float) -> float:
    """Estimates the time that `chunk.overlap` saves, as a share of `training_seconds`. Kills can make it negative."""
    blocking, behind = (state.replace(snapshot_seconds=it) for it in (None, _COPY_SHARE * state.upload_seconds))
    return (
        expected_waste(blocking, training_seconds) - expected_waste(behind, training_seconds)
        if training_seconds
        else 0.0
    )


def chunk_length(state: RunState) -> float:
    steps, minutes = state.config.chunk.steps, state.config.chunk.minutes
    by_steps = math.inf if steps == "auto" or not state.step_seconds else steps * state.step_seconds
    return min(by_steps, best_chunk_seconds(state) if minutes == "auto" else 60 * minutes)


def expected_waste(state: RunState, training_seconds: float) -> float:
    """Estimates the time lost to saves and kills for each second of training. The last save is never avoided."""
    length, upload = min(chunk_length(state), training_seconds), state.upload_seconds
    overlaps = state.snapshot_seconds is not None
    waits = chunk_cost_seconds(state) + overlaps * max(0.0, upload - length)
    at_risk = length / 2 + (upload if overlaps else upload / 2)
    return waits * (1 / length - 1 / training_seconds) + at_risk / mean_life_seconds(state)


def goodput(state: RunState) -> float | None:
    return state.time.steps / state.time.total if state.time.steps else None


def advice(state: RunState) -> Advice | None:
    """Returns the one change that would raise goodput most, if that is by a point or more."""
    if not (share := goodput(state)):
        return None
    change, saved = max(_savings(state), key=lambda saving: saving[1], default=("", 0.0))
    gain = state.time.steps / max(state.time.total - saved, state.time.steps) - share
    return Advice(change=change, gain=gain) if gain >= WORTHWHILE_GAIN else None


def _savings(state: RunState) -> Iterator[tuple[str, float]]:
    """Yields each change with the seconds that it would have saved so far."""
    config, time, chunk = state.config, state.time, state.config.chunk
    if (chunk.steps, chunk.minutes) != ("auto", "auto"):
        automatic = config.model_copy(update={"chunk": chunk.model_copy(update={"steps": "auto", "minutes": "auto"})})
        gain = expected_waste(state, time.steps) - expected_waste(state.replace(config=automatic), time.steps)
        length = format_duration(best_chunk_seconds(state))
        yield f"Set chunk.steps and chunk.minutes to auto, for chunks of about {length}.", gain * time.steps
    if not chunk.overlap:
        saved = min(time.saving, overlap_gain(state, time.steps) * time.steps)
        yield "Set chunk.overlap to true, so that training goes on during an upload.", saved
    elif state.upload_seconds > chunk_length(state):
        yield "Use a faster store, since an upload takes longer than a chunk.", time.saving / 2
    if state.lost_at and not config.hardware.preemption_notice:
        yield "Let the run hear that its machine will go: set hardware.preemption_notice or --time-limit.", time.redone
    if time.evaluation > 2 * state.evaluation_seconds:
        yield "Halve evaluate.tokens, or evaluate less often with evaluate.every_steps.", time.evaluation / 2
    if state.starts > 2:
        yield "Start less often: give each job twice the time.", time.start_up / 2
