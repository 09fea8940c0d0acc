"""The chunks that led to the latest checkpoint, and their metrics. These outlive the checkpoints themselves."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic_core import from_json

from ...core.errors import DamagedError
from ...core.records import Record, StepRow
from ..store import Store, StoredFile, seal
from ..store.transfers import overlapped
from . import layout
from .ledger import Head, Read, entries, read_entry
from .skimming import notable_entries
from .state import Checkpoint, RunState
from .vitals import Vitals, afresh, after_chunk, after_evaluation

Part = TypeVar("Part")
Columns = dict[str, list[Any]]

_RECALLED_ENTRIES = 64


class Metrics(Record):
    """A chunk's rows, by column."""

    columns: Columns


def save_rows(store: Store, checkpoint_id: str, rows: Sequence[StepRow]) -> StoredFile:
    columns = {name: [getattr(row, name) for row in rows] for name in StepRow.model_fields}
    return store.put(layout.metrics_path(checkpoint_id), seal(Metrics(columns=columns)))


def lineage(store: Store, head: Head, reads: Iterable[Read | None] | None = None) -> list[Checkpoint]:
    """Lists the committed chunks, oldest first. Following parents leaves out whatever a rollback dropped."""
    return _along_parents(store, head, notable_entries(store, head) if reads is None else reads, lambda chunk: chunk)


def _along_parents(
    store: Store, head: Head, reads: Iterable[Read | None], part: Callable[[Checkpoint], Part], after: str | None = None
) -> list[Part]:
    """A part of each checkpoint that leads to the latest, from the first or from the one after the id `after`."""
    known: dict[str, tuple[str | None, Part]] = {}
    for read in filter(None, reads):
        # The entry after a commit repeats its checkpoint, so one unreadable entry loses nothing.
        for checkpoint in filter(None, (*read.entry.state.checkpoints, read.entry.checkpoint)):
            known[checkpoint.id] = checkpoint.parent, part(checkpoint)
    chain = []
    wanted = head.state.latest.id if head.state and head.state.latest else None
    while wanted and wanted != after:
        if wanted not in known:
            raise DamagedError(
                f"{store.url}/{layout.entry_path(layout.slot_of(wanted))} and the entries after it are damaged.",
                "Restore them from a copy to see the whole history. Training does not need them.",
            )
        wanted, found = known[wanted]
        chain.append(found)
    return chain[::-1]


def state_after(store: Store, head: Head, checkpoint: Checkpoint) -> RunState | None:
    """Returns the state under which the run went on from `checkpoint`, with what was amended or skipped there."""
    if head.state and head.state.latest == checkpoint:
        return head.state
    since = entries(store, head, layout.slot_of(checkpoint.id))
    successor, *_ = _along_parents(store, head, since, lambda later: later.id, after=checkpoint.id)
    read = read_entry(store, layout.slot_of(successor))
    return read.entry.state if read else None


def state_at_first_commit(store: Store, head: Head) -> RunState | None:
    """Returns None without a commit, or where damaged entries hide it."""
    with suppress(DamagedError):
        ids = _along_parents(store, head, notable_entries(store, head), lambda checkpoint: checkpoint.id)
        if ids and (read := read_entry(store, layout.slot_of(ids[0]))):
            return read.entry.state
    return None


def with_vitals(store: Store, head: Head, state: RunState) -> RunState:
    """Gives a run of format 1 the vitals of its latest chunks."""
    if state.vitals or not state.checkpoints:
        return state.replace(vitals=state.vitals or Vitals())
    vitals = None
    for read in filter(None, entries(store, head, max(0, head.next_slot - _RECALLED_ENTRIES))):
        kind, checkpoint, then = read.entry.kind, read.entry.checkpoint, read.entry.state
        if vitals is None or kind in ("amend", "rollback"):
            vitals = afresh(vitals if kind == "amend" else None, then.step)
        if checkpoint and kind == "commit" and then.machine:
            with suppress(DamagedError):
                vitals = after_chunk(vitals, list(rows(store, [checkpoint])), then.machine, then.scale)
        elif checkpoint and checkpoint.evaluation and checkpoint.step == then.step:
            vitals = after_evaluation(vitals, checkpoint.step, checkpoint.evaluation, checkpoint.validation_text)
    return state.replace(vitals=vitals or Vitals())


def chunk_columns(store: Store, files: Iterable[StoredFile]) -> Iterator[Columns]:
    """A file that has passed the ledger's hash needs no check of its own."""
    return (from_json(data)["columns"] for data in overlapped(store.fetch, files, at_once=8))


def chunk_cells(store: Store, files: Iterable[StoredFile]) -> Iterator[dict[str, list[str]]]:
    """Yields each chunk's columns as they are spelled, with "" for null. Parsing and printing floats is far slower.

    Every value is a number or one of the trainer's own reasons for a skip, so none holds a comma or a bracket.
    """
    for data in overlapped(store.fetch, files, at_once=8):
        columns = re.findall(r'"(\w+)":\[([^]]+)]', data.decode())
        yield {name: cells.replace("null", "").replace('"', "").split(",") for name, cells in columns}


def rows(store: Store, chunks: Iterable[Checkpoint]) -> Iterator[StepRow]:
    return rows_in(chunk_columns(store, (checkpoint.metrics for checkpoint in chunks)))


def metrics_files(store: Store, head: Head) -> list[StoredFile]:
    return _along_parents(store, head, notable_entries(store, head), lambda checkpoint: checkpoint.metrics)


def rows_in(chunks: Iterable[Columns]) -> Iterator[StepRow]:
    for columns in chunks:
        for values in zip(*columns.values(), strict=True):
            yield StepRow.model_validate(dict(zip(columns, values, strict=True)))
