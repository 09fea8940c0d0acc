"""The chunks that led to the latest checkpoint, and their metrics. These outlive the checkpoints themselves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ...core.errors import DamagedError
from ...core.records import Record, StepRow
from ..store import Store, StoredFile, seal
from ..store.transfers import overlapped
from . import layout
from .ledger import Head, Read, entries, read_entry
from .state import Checkpoint, RunState

Part = TypeVar("Part")


class Metrics(Record):
    """A chunk's rows, by column."""

    columns: dict[str, list[Any]]


def save_rows(store: Store, checkpoint_id: str, rows: Sequence[StepRow]) -> StoredFile:
    columns = {name: [getattr(row, name) for row in rows] for name in StepRow.model_fields}
    return store.put(layout.metrics_path(checkpoint_id), seal(Metrics(columns=columns)))


def lineage(store: Store, head: Head, reads: Iterable[Read | None] | None = None) -> list[Checkpoint]:
    """Lists the committed chunks, oldest first. Following parents leaves out whatever a rollback dropped."""
    return _along_parents(store, head, entries(store, head) if reads is None else reads, lambda checkpoint: checkpoint)


def _along_parents(
    store: Store, head: Head, reads: Iterable[Read | None], part: Callable[[Checkpoint], Part], after: str | None = None
) -> list[Part]:
    """A part of each checkpoint that leads to the latest, from the first or from the one after the id `after`."""
    known: dict[str, tuple[str | None, Part]] = {}
    for read in filter(None, reads):
        # The entry after a commit repeats its checkpoint, so one unreadable entry loses nothing.
        for checkpoint in filter(None, (*read.entry.state.checkpoints[-2:], read.entry.checkpoint)):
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
        ids = _along_parents(store, head, entries(store, head), lambda checkpoint: checkpoint.id)
        if ids and (read := read_entry(store, layout.slot_of(ids[0]))):
            return read.entry.state
    return None


def chunk_metrics(store: Store, files: Iterable[StoredFile]) -> Iterator[Metrics]:
    return overlapped(lambda file: store.fetch_record(file, Metrics), files, at_once=4)


def rows(store: Store, chunks: Iterable[Checkpoint]) -> Iterator[StepRow]:
    return _rows_in(store, (checkpoint.metrics for checkpoint in chunks))


def all_rows(store: Store, head: Head) -> Iterator[StepRow]:
    """Streams every committed row. Meanwhile it remembers only where each chunk's rows are."""
    files = _along_parents(store, head, entries(store, head), lambda checkpoint: checkpoint.metrics.model_dump_json())
    return _rows_in(store, map(StoredFile.model_validate_json, files))


def _rows_in(store: Store, files: Iterable[StoredFile]) -> Iterator[StepRow]:
    for metrics in chunk_metrics(store, files):
        for values in zip(*metrics.columns.values(), strict=True):
            yield StepRow.model_validate(dict(zip(metrics.columns, values, strict=True)))
