"""Reads what a report tells about one run, in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...core.records import Sample
from ...storage.run import history
from ...storage.run.ledger import Read, entries, open_run
from ...storage.run.state import Entry, RunState
from ...storage.run.status import Status, status_of
from ...storage.store import Store
from ...tasks.tracking.curves import Curve, Reducer

COLUMNS = ("loss", "lr", "grad_norm", "tokens_per_second")

_POINTS = 600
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


class Story(NamedTuple):
    status: Status
    state: RunState
    curves: dict[str, Curve]
    """There is a curve for each of COLUMNS, and one for `validation`."""
    samples: list[tuple[int, tuple[Sample, ...]]]
    """The samples come with their step, newest first."""
    stints: list[Stint]
    skipped_steps: int


def read_story(store: Store, by: str) -> Story:
    head, state = open_run(store)
    status = status_of(store, head, state)
    stints: list[Stint] = []
    chunks = history.lineage(store, head, _noting_stints(entries(store, head), stints))
    if stints and status.state in ("running", "preparing"):
        stints[-1] = stints[-1]._replace(ending="running")

    reducers = {name: Reducer(getattr(status, by), _POINTS) for name in (*COLUMNS, "validation")}
    skipped = 0
    for metrics in history.chunk_metrics(store, (chunk.metrics for chunk in chunks)):
        for name in COLUMNS:
            reducers[name].add(metrics.columns[by], metrics.columns[name])
        skipped += sum(map(bool, metrics.columns["skipped"]))
    evaluated = [(chunk, chunk.evaluation) for chunk in chunks if chunk.evaluation]
    reducers["validation"].add([getattr(chunk, by) for chunk, _ in evaluated], [each.loss for _, each in evaluated])

    sampled = [(chunk.step, each.samples) for chunk, each in evaluated if each.samples]
    spread = {round(place * (len(sampled) - 1) / (_SAMPLED_STEPS - 1)) for place in range(_SAMPLED_STEPS) if sampled}
    samples = [sampled[index] for index in sorted(spread, reverse=True)]
    return Story(status, state, {name: each.curve() for name, each in reducers.items()}, samples, stints, skipped)


def _noting_stints(reads: Iterable[Read | None], stints: list[Stint]) -> Iterator[Read]:
    """Passes the entries on, so that the ledger is read once."""
    writer = None
    for read in filter(None, reads):
        entry, step = read.entry, read.entry.state.step
        if entry.writer != writer:
            writer, host = entry.writer, entry.state.claim.host if entry.state.claim else ""
            stints.append(Stint(host, "", entry.time, entry.time, step, step, "interrupted", ()))
        stints[-1] = _after(stints[-1], entry)
        yield read


def _after(stint: Stint, entry: Entry) -> Stint:
    state = entry.state
    stint = stint._replace(ended=entry.time, last_step=state.step)
    if entry.kind == "commit" and state.machine:
        stint = stint._replace(device=f"{state.machine.device_name}, {state.machine.precision}")
    if entry.kind == "release":
        return stint._replace(ending=entry.note or state.phase, notes=(*stint.notes, *filter(None, [state.error])))
    if not state.claim:
        stint = stint._replace(ending=entry.kind)
    if entry.kind in _NOTABLE:
        return stint._replace(notes=(*stint.notes, f"{entry.kind.capitalize()} at step {state.step:,}. {entry.note}"))
    return stint._replace(notes=(*stint.notes, entry.note)) if entry.note else stint
