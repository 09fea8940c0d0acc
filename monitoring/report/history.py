"""Reads what a report tells about one run, in bounded memory."""

from collections.abc import Iterable, Iterator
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

_SAMPLED_STEPS = 4
_NOTABLE = ("amend", "fault", "discard", "rollback")


class Stint(NamedTuple):
    """One process's time with the run."""

    host: str
    device: str
    started: float
    ended: float
    """A stint that was cut off ends when it last wrote to the ledger."""
    first_step: int
    last_step: int
    ending: str
    """`interrupted`, `running`, or the reason in its release."""
    notes: tuple[str, ...]
    price_per_hour: float | None = None


class Mark(NamedTuple):
    """Something that happened at a place on the curves."""

    x: int
    step: int
    kind: str
    text: str


class Story(NamedTuple):
    status: Status
    state: RunState
    curves: dict[str, Curve]
    """There is a curve for each of COLUMNS, one for `validation`, and one for each further metric."""
    samples: list[tuple[int, tuple[Sample, ...]]]
    """The samples come with their step, newest first."""
    stints: list[Stint]
    skipped_steps: int
    marks: list[Mark]
    bits_per_byte: Curve
    """This stands in for the `validation` curve beside a run with another tokenizer."""


def read_story(store: Store, by: str, points: int = 600) -> Story:
    head, state = open_run(store)
    status = status_of(store, head, state)
    stints: list[Stint] = []
    changes: list[Entry] = []
    chunks = history.lineage(store, head, _noting(notable_entries(store, head), stints, changes))
    if stints and status.state in ("running", "preparing"):
        stints[-1] = stints[-1]._replace(ending="running")

    last = getattr(status, by)
    reducers, skipped = {name: CurveBinner(last, points) for name in COLUMNS}, 0
    for columns in history.chunk_columns(store, (chunk.metrics for chunk in chunks)):
        for name in COLUMNS:
            reducers[name].add(columns[by], columns[name])
        skipped += len(columns["skipped"]) - columns["skipped"].count(None)
    scores: dict[str, dict[int, float]] = {"validation": {}}
    tasks = scores_of(store, chunks)
    for chunk in chunks:
        figures = {"validation": chunk.evaluation.loss} | chunk.evaluation.other_metrics if chunk.evaluation else {}
        figures |= _losses_by_source(chunk)
        for name, value in (figures | task_metrics(tasks.get(chunk.id, {}))).items():
            scores.setdefault(name, {})[getattr(chunk, by)] = value
    for name, values in scores.items():
        reducers[name] = CurveBinner(last, points if name == "validation" else points // 8)
        reducers[name].add(list(values), list(values.values()))

    curves = {name: each.curve() for name, each in reducers.items()}
    marks = _marks(status, state, changes, by)
    return Story(
        status, state, curves, _samples(chunks), stints, skipped, marks, _bits_per_byte(chunks, by, last, points)
    )


def _bits_per_byte(chunks: list[Checkpoint], by: str, last: int, points: int) -> Curve:
    scores = {getattr(chunk, by): chunk.evaluation.bits_per_byte for chunk in chunks if chunk.evaluation}
    reducer = CurveBinner(last, points)
    reducer.add(list(scores), list(scores.values()))
    return reducer.curve()


def _losses_by_source(chunk: Checkpoint) -> dict[str, float]:
    losses = chunk.evaluation.loss_by_source if chunk.evaluation else {}
    return {f"Validation loss on {name}": loss for name, loss in losses.items()}


def _samples(chunks: list[Checkpoint]) -> list[tuple[int, tuple[Sample, ...]]]:
    sampled = [
        (chunk.step, chunk.evaluation.samples) for chunk in chunks if chunk.evaluation and chunk.evaluation.samples
    ]
    spread = {round(place * (len(sampled) - 1) / (_SAMPLED_STEPS - 1)) for place in range(_SAMPLED_STEPS) if sampled}
    return [sampled[index] for index in sorted(spread, reverse=True)]


def _marks(status: Status, state: RunState, changes: list[Entry], by: str) -> list[Mark]:
    """An amendment that a rollback has undone is no part of the curves, and so has no mark."""
    if not (plan := state.plan):
        return []
    standing: list[Entry] = []
    standing_at: dict[int | None, list[Entry]] = {}
    for entry in changes:
        if entry.kind == "rollback":
            standing_at[entry.slot - 1] = standing  # A rollback leaves the history of its claim.
            standing = standing_at.get(entry.state.returned_to_slot, standing)
            standing = [earlier for earlier in standing if earlier.state.step < entry.state.step]
        standing.append(entry)
    found = [(entry.state.step, {"amend": "amendment"}.get(entry.kind, entry.kind), entry.note) for entry in standing]
    found += [(finding.step, finding.kind, finding.message) for finding in status.health]
    return [
        Mark(step if by == "step" else tokens_after(plan.segments, step), step, *rest) for step, *rest in sorted(found)
    ]


def _noting(reads: Iterable[Read], stints: list[Stint], changes: list[Entry]) -> Iterator[Read]:
    """Passes the entries on, so that the ledger is read once."""
    writer = None
    for read in reads:
        entry, step, claim = read.entry, read.entry.state.step, read.entry.state.claim
        if entry.writer != writer:
            writer, (host, price) = entry.writer, (claim.host, claim.price_per_hour) if claim else ("", None)
            stints.append(Stint(host, "", entry.time, entry.time, step, step, "interrupted", (), price))
        stints[-1] = _after(stints[-1], entry)
        if entry.kind in ("amend", "rollback"):
            changes.append(entry)
        yield read


def _after(stint: Stint, entry: Entry) -> Stint:
    state = entry.state
    stint = stint._replace(ended=entry.time, last_step=state.step)
    if stint.last_step > stint.first_step and state.machine:
        stint = stint._replace(device=f"{state.machine.device_name}, {state.machine.precision}")
    if entry.kind == "release":
        return stint._replace(ending=entry.note or state.phase, notes=(*stint.notes, *filter(None, [state.error])))
    if not state.claim:
        stint = stint._replace(ending=entry.kind)
    if entry.kind in _NOTABLE:
        return stint._replace(notes=(*stint.notes, f"{entry.kind.capitalize()} at step {state.step:,}. {entry.note}"))
    return stint._replace(notes=(*stint.notes, entry.note)) if entry.note else stint
