"""Reads what a report tells about one run: its curves, its samples, and the sessions that trained it.

A run can have millions of steps. So the metrics are read one chunk at a time and binned to a fixed number of points,
and the ledger is read only once. The curves are those of the run's current history, without the steps that a rollback
has undone. The sessions are all that there were.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ...core.order.segments import tokens_after
from ...core.records import Sample, task_metrics
from ...storage.run import history
from ...storage.run.ledger import Read, notable_entries, open_run
from ...storage.run.scores import scores_of
from ...storage.run.state import Checkpoint, Entry, RunState
from ...storage.store import Store
from ..curves import Curve, CurveBinner
from ..status import Status, status_of

COLUMNS = ("loss", "lr", "grad_norm", "tokens_per_second")
"""The metrics of a step that get a curve."""
SOURCE_LOSS_PREFIX = "Validation loss on "
"""The start of the key of one source's curve."""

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


def read_run_history(store: Store, by: str, points: int = 600) -> RunHistory:
    """`by` is the x-axis, "step" or "tokens". `points` bounds the size of each curve."""
    head, state = open_run(store)
    status = status_of(store, head, state)
    sessions: list[SessionSummary] = []
    changes: list[Entry] = []
    chunks = history.lineage(store, head, _collecting(notable_entries(store, head), sessions, changes))
    if sessions and status.state in ("running", "preparing"):
        sessions[-1] = sessions[-1]._replace(ending="running")

    last_x = getattr(status, by)
    curves, skipped_steps = _training_curves(store, chunks, by, last_x, points)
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
    )


def _training_curves(
    store: Store, chunks: list[Checkpoint], by: str, last_x: int, points: int
) -> tuple[dict[str, Curve], int]:
    """Returns a curve for each of COLUMNS, and the number of steps whose update was skipped."""
    binners = {name: CurveBinner(last_x, points) for name in COLUMNS}
    skipped_steps = 0
    for columns in history.chunk_columns(store, (chunk.metrics for chunk in chunks)):
        for name in COLUMNS:
            binners[name].add(columns[by], columns[name])
        skipped_steps += len(columns["skipped"]) - columns["skipped"].count(None)
    return {name: binner.curve() for name, binner in binners.items()}, skipped_steps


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
    """Marks the amendments, rollbacks and health findings, in order of step."""
    if not state.plan:
        return []
    events: list[tuple[int, str, str]] = []
    for entry in _changes_in_effect(changes):
        kind: str = "amendment" if entry.kind == "amend" else entry.kind
        events.append((entry.state.step, kind, entry.note))
    for finding in status.health:
        events.append((finding.step, finding.kind, finding.message))
    marks = []
    for step, kind, text in sorted(events):
        x = step if by == "step" else tokens_after(state.plan.segments, step)
        marks.append(Mark(x, step, kind, text))
    return marks


def _changes_in_effect(changes: list[Entry]) -> list[Entry]:
    """Leaves out the changes that a rollback has undone, since they are no part of the curves."""
    in_effect: list[Entry] = []
    # What was in effect in each history that a rollback has left, since a later one may return to it.
    left_at_slot: dict[int | None, list[Entry]] = {}
    for entry in changes:
        if entry.kind == "rollback":
            left_at_slot[entry.slot - 1] = in_effect  # The slot before a rollback is that of its claim.
            in_effect = left_at_slot.get(entry.state.returned_to_slot, in_effect)
            in_effect = [earlier for earlier in in_effect if earlier.state.step < entry.state.step]
        in_effect.append(entry)
    return in_effect


def _collecting(reads: Iterable[Read], sessions: list[SessionSummary], changes: list[Entry]) -> Iterator[Read]:
    """Passes the ledger's entries on, and fills `sessions` and `changes` on the way, so that it is read only once."""
    writer = None
    for read in reads:
        entry = read.entry
        if entry.writer != writer:
            writer = entry.writer
            sessions.append(_new_session(entry))
        sessions[-1] = _with_entry(sessions[-1], entry)
        if entry.kind in ("amend", "rollback"):
            changes.append(entry)
        yield read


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

    if entry.kind == "release":
        note = state.error
    elif entry.kind in _NOTABLE_KINDS:
        note = f"{entry.kind.capitalize()} at step {state.step:,}. {entry.note}"
    else:
        note = entry.note
    if note:
        session = session._replace(notes=(*session.notes, note))
    return session
