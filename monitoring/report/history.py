"""Reads what a report tells about one run: its curves, its samples, and the sessions that trained it.

A run can have millions of steps. So the metrics are read one chunk at a time and binned to a fixed number of points,
and the ledger is read only once. The curves are those of the run's current history, without the steps that a rollback
has undone. The steps that a recovery abandoned have curves of their own. The sessions are all that there were.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...core.errors import DamagedError
from ...core.order.segments import tokens_after
from ...core.records import Sample, task_metrics
from ...storage.run import history
from ...storage.run.accounts import Recovery
from ...storage.run.ledger import Read, open_run
from ...storage.run.rollups import fetch_metrics, ledger_outline
from ...storage.run.scores import scores_of
from ...storage.run.state import Checkpoint, Entry, RunState
from ...storage.store import Store
from ..curves import NOT_FINITE, Curve, CurveBinner
from ..status import Status, status_of
from .layers import LayerBinner, LayerMap

COLUMNS = ("loss", "lr", "grad_norm", "tokens_per_second")
"""The metrics of a step that get a curve."""
SOURCE_LOSS_PREFIX = "Validation loss on "
"""The start of the key of one source's curve."""

# For the few steps of one chunk, calling NumPy takes longer than its work.
_STEPS_BINNED_AT_ONCE = 20_000
# The speed of abandoned steps says nothing about why they diverged.
_ABANDONED_COLUMNS = ("loss", "lr", "grad_norm")
# A run's recoveries share this many times fewer points than a main curve has, and only the latest are drawn.
_ABANDONED_THINNING = 4
_MIN_ABANDONED_POINTS = 20
_MAX_DRAWN_RECOVERIES = 20
# Samples are shown for the first evaluation, the last, and two in between.
_SAMPLED_STEPS = 4
# A run may have any number of other metrics, so each gets this many times fewer points than the main curves.
_OTHER_CURVE_THINNING = 8
# The kinds of ledger entry that a session's notes name, with their step.
_NOTABLE_KINDS = ("amend", "fault", "discard", "rollback")


class SessionSummary(NamedTuple):
    """One process's hold on the run, from its claim to its last ledger entry."""

    host: str
    device: str
    started: float
    ended: float
    """A session that was cut off ends when it last wrote to the ledger."""
    first_step: int
    last_step: int
    ending: str
    """`interrupted`, `running`, or the reason in its release."""
    notes: tuple[str, ...]
    price_per_hour: float | None = None


class Mark(NamedTuple):
    """Something that happened at a place on the curves."""

    x: int
    """In steps or in tokens, as the curves are."""
    step: int
    kind: str
    text: str


class _Event(NamedTuple):
    step: int
    kind: str
    text: str


class AbandonedSteps(NamedTuple):
    """The steps that one recovery has undone."""

    number: int
    """Counts the run's recoveries from 1."""
    x: int
    """Where the run went back to."""
    curves: dict[str, Curve]
    """A value that was not finite is NOT_FINITE here."""
    layers: LayerMap | None


class RunHistory(NamedTuple):
    status: Status
    state: RunState
    curves: dict[str, Curve]
    """A curve for each of COLUMNS, one for `validation`, and one for each further metric."""
    samples: list[tuple[int, tuple[Sample, ...]]]
    """The samples with their step, newest first."""
    sessions: list[SessionSummary]
    skipped_steps: int
    marks: list[Mark]
    bits_per_byte: Curve
    """Replaces the `validation` curve beside a run with another tokenizer."""
    layers: LayerMap | None
    abandoned: list[AbandonedSteps]


def read_run_history(store: Store, by: str, points: int = 600) -> RunHistory:
    """`by` is the x-axis, "step" or "tokens". `points` bounds the size of each curve."""
    head, state = open_run(store)
    status = status_of(store, head, state)
    sessions: list[SessionSummary] = []
    changes: list[Entry] = []
    chunks = history.lineage(store, head, _collecting(ledger_outline(store, head), sessions, changes))
    if sessions and status.state in ("running", "preparing"):
        sessions[-1] = sessions[-1]._replace(ending="running")

    last_x = getattr(status, by)
    curves, layers, skipped_steps = _training_curves(store, chunks, by, last_x, points)
    for name, values in _scores(store, chunks, by).items():
        curves[name] = _binned(values, last_x, points if name == "validation" else points // _OTHER_CURVE_THINNING)
    bits_per_byte = {getattr(chunk, by): chunk.evaluation.bits_per_byte for chunk in chunks if chunk.evaluation}
    return RunHistory(
        status=status,
        state=state,
        curves=curves,
        samples=_samples(chunks),
        sessions=sessions,
        skipped_steps=skipped_steps,
        marks=_marks(status, state, changes, by),
        bits_per_byte=_binned(bits_per_byte, last_x, points),
        layers=layers,
        abandoned=_abandoned_steps(store, state, by, points),
    )


def _training_curves(
    store: Store, chunks: list[Checkpoint], by: str, last_x: int, points: int
) -> tuple[dict[str, Curve], LayerMap | None, int]:
    """Returns a curve for each of COLUMNS, the layers' statistics, and the number of steps whose update was skipped."""
    binners = {name: CurveBinner(last_x, points) for name in COLUMNS}
    layers = LayerBinner(last_x, points)
    skipped_steps = 0
    waiting: history.Columns = {name: [] for name in (by, *COLUMNS)}
    for number, data in enumerate(fetch_metrics(store, (chunk.metrics for chunk in chunks)), 1):
        columns = history.columns_in(data, {"step", "skipped", *waiting})
        _add_layers(layers, data, columns, by)
        skipped_steps += len(columns["skipped"]) - columns["skipped"].count(None)
        for name, values in waiting.items():
            values += columns[name]
        if len(waiting[by]) >= _STEPS_BINNED_AT_ONCE or number == len(chunks):
            xs = np.asarray(waiting[by], float)
            for name in COLUMNS:
                binners[name].add(xs, waiting[name])
            waiting = {name: [] for name in waiting}
    return {name: binner.curve() for name, binner in binners.items()}, layers.map(), skipped_steps


def _add_layers(layers: LayerBinner, data: bytes, columns: history.Columns, by: str) -> None:
    for stats in history.layers_in(data):
        layers.add(columns[by][bisect_left(columns["step"], stats.step)], stats)


def _abandoned_steps(store: Store, state: RunState, by: str, points: int) -> list[AbandonedSteps]:
    drawn = list(enumerate(state.recoveries, 1))[-_MAX_DRAWN_RECOVERIES:]
    abandoned = []
    for number, recovery in drawn:
        share = max(_MIN_ABANDONED_POINTS, points // _ABANDONED_THINNING // len(drawn))
        with suppress(DamagedError):  # The run is whole without these steps, and the recovery is still listed.
            data = store.fetch(recovery.metrics)
            columns = history.columns_in(data, {"step", by, *_ABANDONED_COLUMNS})
            if columns["step"]:
                first_x = min(_place_of(state, recovery.step, by), columns[by][0])
                layers = LayerBinner(columns[by][-1], share * _ABANDONED_THINNING, first_x)
                _add_layers(layers, data, columns, by)
                curves = _abandoned_curves(columns, by, first_x, share)
                abandoned.append(AbandonedSteps(number, first_x, curves, layers.map()))
    return abandoned


def _abandoned_curves(columns: history.Columns, by: str, first_x: int, points: int) -> dict[str, Curve]:
    curves = {}
    for name in _ABANDONED_COLUMNS:
        binner = CurveBinner(columns[by][-1], points, first_x)
        binner.add(columns[by], [NOT_FINITE if value is None else value for value in columns[name]])
        curves[name] = binner.curve()
    return curves


def _place_of(state: RunState, step: int, by: str) -> int:
    assert state.plan
    return step if by == "step" else tokens_after(state.plan.segments, step)


def _scores(store: Store, chunks: list[Checkpoint], by: str) -> dict[str, dict[int, float]]:
    """Gives the values of each evaluation metric and task score, by their place on the x-axis."""
    scores: dict[str, dict[int, float]] = {"validation": {}}
    tasks = scores_of(store, chunks)
    for chunk in chunks:
        metrics = {}
        if chunk.evaluation:
            metrics = {"validation": chunk.evaluation.loss} | chunk.evaluation.other_metrics
        metrics |= _losses_by_source(chunk)
        metrics |= task_metrics(tasks.get(chunk.id, {}))
        for name, value in metrics.items():
            scores.setdefault(name, {})[getattr(chunk, by)] = value
    return scores


def _binned(values: Mapping[int, float | None], last_x: int, points: int) -> Curve:
    binner = CurveBinner(last_x, points)
    binner.add(list(values), list(values.values()))
    return binner.curve()


def _losses_by_source(chunk: Checkpoint) -> dict[str, float]:
    losses = chunk.evaluation.loss_by_source if chunk.evaluation else {}
    return {f"{SOURCE_LOSS_PREFIX}{name}": loss for name, loss in losses.items()}


def _samples(chunks: list[Checkpoint]) -> list[tuple[int, tuple[Sample, ...]]]:
    sampled = [
        (chunk.step, chunk.evaluation.samples) for chunk in chunks if chunk.evaluation and chunk.evaluation.samples
    ]
    if not sampled:
        return []
    evenly_spaced = {round(place * (len(sampled) - 1) / (_SAMPLED_STEPS - 1)) for place in range(_SAMPLED_STEPS)}
    return [sampled[index] for index in sorted(evenly_spaced, reverse=True)]


def _marks(status: Status, state: RunState, changes: list[Entry], by: str) -> list[Mark]:
    """Marks the amendments, rollbacks, recoveries and health findings, in order of step."""
    if not state.plan:
        return []
    events = _changes_in_effect(changes)
    events += [_Event(recovery.step, "recovery", str(recovery)) for recovery in state.recoveries]
    events += [_Event(finding.step, finding.kind, finding.message) for finding in status.health]
    events.sort(key=lambda event: event.step)
    return [Mark(_place_of(state, event.step, by), *event) for event in events]


def _changes_in_effect(changes: list[Entry]) -> list[_Event]:
    """Leaves out the changes that a rollback has undone, since they are no part of the curves."""
    in_effect: list[_Event] = []
    # What was in effect in each history that a rollback has left, since a later one may return to it.
    left_at_slot: dict[int | None, list[_Event]] = {}
    for entry in changes:
        step = entry.state.step
        if entry.kind == "amend":
            in_effect.append(_Event(step, "amendment", entry.note))
            continue
        left_at_slot[entry.slot - 1] = in_effect  # A history is known by the slot before the rollback that left it.
        in_effect = left_at_slot.get(entry.state.returned_to_slot, in_effect)
        if _recovery_in(entry):
            # A recovery keeps the run's settings, so a later amendment now applies from the step that it goes back to.
            kept = [event for event in in_effect if event.step <= step or event.kind == "amendment"]
            in_effect = [event._replace(step=min(event.step, step)) for event in kept]
        else:
            in_effect = [event for event in in_effect if event.step < step]
            in_effect.append(_Event(step, "rollback", entry.note))
    return in_effect


def _recovery_in(entry: Entry) -> Recovery | None:
    """Returns the recovery that begins with this entry, if one does."""
    return next((recovery for recovery in entry.state.recoveries if recovery.slot == entry.slot), None)


def _applies_remedy(entry: Entry, previous: Entry | None) -> bool:
    """A recovery's second entry is an amendment by its kind, but no person has changed anything."""
    was_returning = previous is not None and previous.state.recovery_phase == "returning"
    return entry.kind == "amend" and was_returning and entry.state.recovery_phase == "applied"


def _collecting(
    outline: Iterable[Read | Checkpoint], sessions: list[SessionSummary], changes: list[Entry]
) -> Iterator[Read | Checkpoint]:
    """Passes the ledger's entries on, and fills `sessions` and `changes` on the way, so that it is read only once."""
    previous: Entry | None = None
    for read in outline:
        yield read
        if isinstance(read, Checkpoint):
            continue
        entry = read.entry
        if not previous or entry.writer != previous.writer:
            sessions.append(_new_session(entry))
        sessions[-1] = _with_entry(sessions[-1], entry)
        if not _applies_remedy(entry, previous):
            sessions[-1] = _with_note(sessions[-1], entry, previous)
            if entry.kind in ("amend", "rollback"):
                changes.append(entry)
        previous = entry


def _new_session(entry: Entry) -> SessionSummary:
    claim = entry.state.claim
    return SessionSummary(
        host=claim.host if claim else "",
        device="",
        started=entry.time,
        ended=entry.time,
        first_step=entry.state.step,
        last_step=entry.state.step,
        ending="interrupted",  # Until an entry says otherwise.
        notes=(),
        price_per_hour=claim.price_per_hour if claim else None,
    )


def _with_entry(session: SessionSummary, entry: Entry) -> SessionSummary:
    state = entry.state
    session = session._replace(ended=entry.time, last_step=state.step)
    # Until a session has trained, the state still names the previous one's machine.
    if session.last_step > session.first_step and state.machine:
        session = session._replace(device=f"{state.machine.device_name}, {state.machine.precision}")

    if entry.kind == "release":
        session = session._replace(ending=entry.note or state.phase)
    elif not state.claim:
        session = session._replace(ending=entry.kind)
    return session


def _with_note(session: SessionSummary, entry: Entry, previous: Entry | None) -> SessionSummary:
    state = entry.state
    if entry.kind == "release":
        note = state.error
    elif recovery := _recovery_in(entry):
        note = f"Recovery at step {recovery.last_step:,}, back to step {recovery.step:,}."
    elif entry.kind in _NOTABLE_KINDS:
        note = f"{entry.kind.capitalize()} at step {state.step:,}. {entry.note}"
    else:
        note = entry.note
    if not note:
        return session
    notes = session.notes
    if previous and _ends_export(entry, previous):
        notes = notes[:-1]  # The note that it had begun stays only if it never ended.
    return session._replace(notes=(*notes, note))


def _ends_export(entry: Entry, previous: Entry) -> bool:
    """Says whether the session's entry before this one began the export that this one completes."""
    if not (entry.kind == previous.kind == "export" and entry.writer == previous.writer):
        return False
    under_way = {record.to for record in previous.state.exports if not record.done}
    return any(record.done and record.to in under_way for record in entry.state.exports)
