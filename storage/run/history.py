"""A run's history: the chunks that led to its latest checkpoint, and the metrics of their steps.

Each commit stores its metrics in a file of their own, which stays when the checkpoint is deleted. The ledger also holds
commits that a rollback has undone, so the history is found by following each checkpoint's `parent` back from the
latest. That needs old ledger entries, which training itself never does.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic_core import from_json

from ...core.errors import DamagedError
from ...core.records import Record, StepRow
from ..store import Store, StoredFile, seal
from ..store.transfers import SMALL_FILES_AT_ONCE, overlapped
from . import formats, layout
from .health_summary import HealthSummary
from .ledger import Head, Read, entries, notable_entries, read_entry
from .state import Checkpoint, RunState

T = TypeVar("T")
Columns = dict[str, list[Any]]

# One column of a metrics file, as in "loss":[3.1,null,2.9].
_COLUMN = re.compile(r'"(\w+)":\[([^]]+)]')


class Metrics(Record):
    """The metrics of a chunk's steps, stored by column."""

    columns: Columns


def save_rows(store: Store, checkpoint_id: str, rows: Sequence[StepRow]) -> StoredFile:
    columns = {name: [getattr(row, name) for row in rows] for name in StepRow.model_fields}
    return store.put(layout.metrics_path(checkpoint_id), seal(Metrics(columns=columns)))


def lineage(store: Store, head: Head, reads: Iterable[Read | None] | None = None) -> list[Checkpoint]:
    """Lists the checkpoints that led to the latest, oldest first. Pass `reads` if the entries are already at hand."""
    if reads is None:
        reads = notable_entries(store, head)
    return _follow_parents(store, head, reads, lambda checkpoint: checkpoint)


def _follow_parents(
    store: Store, head: Head, reads: Iterable[Read | None], pick: Callable[[Checkpoint], T], after: str | None = None
) -> list[T]:
    """Returns `pick` of each checkpoint that leads to the latest, oldest first.

    Only what `pick` returns is held in memory. With `after`, the list starts after the checkpoint with that id.
    """
    parents: dict[str, str | None] = {}
    picked: dict[str, T] = {}
    for read in reads:
        if read is None:
            continue
        # The entry after a commit repeats its checkpoint, so one unreadable entry loses nothing.
        for checkpoint in (*read.entry.state.checkpoints, read.entry.checkpoint):
            if checkpoint:
                parents[checkpoint.id] = checkpoint.parent
                picked[checkpoint.id] = pick(checkpoint)

    newest_first = []
    current = head.state.latest.id if head.state and head.state.latest else None
    while current and current != after:
        if current not in parents:
            raise DamagedError(
                f"{store.url}/{layout.entry_path(layout.slot_of(current))} and the entries after it are damaged.",
                "Restore them from a copy to see the whole history. Training does not need them.",
            )
        newest_first.append(picked[current])
        current = parents[current]
    return newest_first[::-1]


def state_after(store: Store, head: Head, checkpoint: Checkpoint) -> RunState | None:
    """Returns the state under which the run went on from `checkpoint`, with what was amended or skipped there."""
    if head.state and head.state.latest == checkpoint:
        return head.state
    later_entries = entries(store, head, layout.slot_of(checkpoint.id))
    later_ids = _follow_parents(store, head, later_entries, lambda later: later.id, after=checkpoint.id)
    return _state_at_commit(store, later_ids[0])


def state_at_first_commit(store: Store, head: Head) -> RunState | None:
    """Returns None if there is no commit, or if damaged entries hide the first."""
    with suppress(DamagedError):
        ids = _follow_parents(store, head, notable_entries(store, head), lambda checkpoint: checkpoint.id)
        if ids:
            return _state_at_commit(store, ids[0])
    return None


def _state_at_commit(store: Store, checkpoint_id: str) -> RunState | None:
    read = read_entry(store, layout.slot_of(checkpoint_id))
    return read.entry.state if read else None


def with_health_summary(store: Store, head: Head, state: RunState) -> RunState:
    """Makes sure that `state` has a health summary. If the run has kept none, its latest chunks are replayed."""
    if not formats.lacks_health_summary(state):
        return state.replace(vitals=state.vitals or HealthSummary())
    reads = entries(store, head, max(0, head.next_slot - formats.REPLAYED_ENTRIES))
    readable = (read.entry for read in reads if read)
    summary = formats.replay_health_summary(readable, lambda checkpoint: list(rows(store, [checkpoint])))
    return state.replace(vitals=summary)


def chunk_columns(store: Store, files: Iterable[StoredFile]) -> Iterator[Columns]:
    """Yields the columns of each metrics file. They skip `unseal`, since `fetch` has checked the file's hash."""
    for data in overlapped(store.fetch, files, SMALL_FILES_AT_ONCE):
        yield from_json(data)["columns"]


def chunk_cells(store: Store, files: Iterable[StoredFile]) -> Iterator[dict[str, list[str]]]:
    """Yields the columns of each metrics file as text, with "" for null. Parsing and printing floats is far slower.

    Every value is a number or one of the trainer's own reasons for a skip, so none holds a comma or a bracket.
    """
    for data in overlapped(store.fetch, files, SMALL_FILES_AT_ONCE):
        columns = _COLUMN.findall(data.decode())
        yield {name: cells.replace("null", "").replace('"', "").split(",") for name, cells in columns}


def rows(store: Store, chunks: Iterable[Checkpoint]) -> Iterator[StepRow]:
    return rows_in(chunk_columns(store, (checkpoint.metrics for checkpoint in chunks)))


def metrics_files(store: Store, head: Head) -> list[StoredFile]:
    """Lists the metrics files of the chunks that led to the latest checkpoint, oldest first."""
    return _follow_parents(store, head, notable_entries(store, head), lambda checkpoint: checkpoint.metrics)


def rows_in(chunks: Iterable[Columns]) -> Iterator[StepRow]:
    for columns in chunks:
        for values in zip(*columns.values(), strict=True):
            yield StepRow.model_validate(dict(zip(columns, values, strict=True)))
