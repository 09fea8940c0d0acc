"""A run's history: the chunks that led to its latest checkpoint, and the metrics of their steps.

Each commit stores its metrics in a file of their own, which stays when the checkpoint is deleted. The ledger also holds
commits that a rollback has undone, so the history is found by following each checkpoint's `parent` back from the
latest. That needs old ledger entries, which training can always do without. In a long run, most of those entries and
metrics are read from the copies that rollups.py keeps.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic_core import from_json

from ...core.errors import DamagedError
from ...core.records import PER_LAYER_FIGURES, STEP_COLUMNS, LayerStats, Record, StepRow
from ..store import Store, StoredFile, seal
from . import formats, layout
from .health_summary import HealthSummary
from .ledger import Head, Read, entries, read_entry
from .rollups import checkpoints_in, fetch_metrics, ledger_outline
from .state import Checkpoint, RunState

T = TypeVar("T")
Columns = dict[str, list[Any]]

_LAYERS_KEY = b',"layers":{'


class Metrics(Record):
    """The metrics of a chunk's steps, stored by column."""

    columns: Columns
    layers: dict[int, dict[str, str]]
    """The layers' statistics by step. Each figure is text with commas, since JSON has no NaN and no infinity."""


def save_rows(store: Store, checkpoint_id: str, rows: Sequence[StepRow]) -> StoredFile:
    columns = {name: [getattr(row, name) for row in rows] for name in STEP_COLUMNS}
    layers = {row.step: _as_text(row.layers) for row in rows if row.layers}
    return store.put(layout.metrics_path(checkpoint_id), seal(Metrics(columns=columns, layers=layers)))


def _as_text(stats: LayerStats) -> dict[str, str]:
    figures = {name: getattr(stats, name) for name in ("names", *PER_LAYER_FIGURES)}
    figures["max_output_logit"] = (stats.max_output_logit,)
    return {name: ",".join("" if value is None else str(value) for value in values) for name, values in figures.items()}


def layers_in(data: bytes) -> list[LayerStats]:
    """Returns the layers' statistics in the bytes of a metrics file. The columns before them are not parsed."""
    start = data.rfind(_LAYERS_KEY)
    if start < 0:
        return []
    stored = from_json(b"{" + data[start + 1 :])["layers"]
    return [_from_text(int(step), figures) for step, figures in stored.items()]


def _from_text(step: int, figures: dict[str, str]) -> LayerStats:
    fields: dict[str, Any] = {"step": step, "names": figures["names"].split(",")}
    for name in PER_LAYER_FIGURES:
        fields[name] = [cell or None for cell in figures[name].split(",")]
    fields["max_output_logit"] = figures["max_output_logit"] or None
    return LayerStats.model_validate(fields)


def lineage(store: Store, head: Head, reads: Iterable[Read | Checkpoint | None] | None = None) -> list[Checkpoint]:
    """Lists the checkpoints that led to the latest, oldest first. Pass `reads` if the entries are already at hand."""
    if reads is None:
        reads = ledger_outline(store, head)
    return _follow_parents(store, head, reads, lambda checkpoint: checkpoint)


def _follow_parents(
    store: Store,
    head: Head,
    reads: Iterable[Read | Checkpoint | None],
    pick: Callable[[Checkpoint], T],
    after: str | None = None,
) -> list[T]:
    """Returns `pick` of each checkpoint that leads to the latest, oldest first.

    Only what `pick` returns is held in memory. With `after`, the list starts after the checkpoint with that id.
    """
    parents: dict[str, str | None] = {}
    picked: dict[str, T] = {}
    for checkpoint in checkpoints_in(reads):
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


def rows_since(store: Store, head: Head, checkpoint: Checkpoint | None) -> Iterator[StepRow]:
    """Yields the committed steps after `checkpoint`. With None, that is all of them."""
    later_entries = entries(store, head, layout.slot_of(checkpoint.id)) if checkpoint else ledger_outline(store, head)
    after = checkpoint.id if checkpoint else None
    return rows(store, _follow_parents(store, head, later_entries, lambda later: later, after))


def state_at_first_commit(store: Store, head: Head) -> RunState | None:
    """Returns None if there is no commit, or if damaged entries hide the first."""
    with suppress(DamagedError):
        ids = _follow_parents(store, head, ledger_outline(store, head), lambda checkpoint: checkpoint.id)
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
    for data in fetch_metrics(store, files):
        yield from_json(data)["columns"]


def columns_in(data: bytes, names: Iterable[str]) -> Columns:
    """Parses only these columns of a metrics file."""
    texts = _column_texts(data)
    return {name: from_json(b"[" + texts[name] + b"]") for name in names}


def chunk_cells(store: Store, files: Iterable[StoredFile]) -> Iterator[dict[str, list[str]]]:
    """Yields the columns of each metrics file as text, with "" for null. Parsing and printing floats is far slower."""
    for data in fetch_metrics(store, files):
        yield {name: _cells(text) for name, text in _column_texts(data).items() if text}


def _column_texts(data: bytes) -> dict[str, bytes]:
    """Returns what stands between the brackets of each column, as in "loss":[3.1,null,2.9].

    Every value is a number or one of the trainer's own reasons for a skip, so none holds a comma or a bracket. Nothing
    else in the file has a square bracket.
    """
    texts = {}
    end = 0
    while (start := data.find(b"[", end)) >= 0:
        name = data[end:start].split(b'"')[-2].decode()
        end = data.index(b"]", start)
        texts[name] = data[start + 1 : end]
    return texts


def _cells(column: bytes) -> list[str]:
    text = column.decode()
    if "n" in text or '"' in text:  # Looking for one character is much quicker than a `replace` that finds nothing.
        text = text.replace("null", "").replace('"', "")
    return text.split(",")


def rows(store: Store, chunks: Iterable[Checkpoint]) -> Iterator[StepRow]:
    return rows_with_layers(store, (checkpoint.metrics for checkpoint in chunks))


def rows_with_layers(store: Store, files: Iterable[StoredFile]) -> Iterator[StepRow]:
    """Yields the rows of each metrics file just as `save_rows` was given them."""
    for data in fetch_metrics(store, files):
        by_step = {stats.step: stats for stats in layers_in(data)}
        for row in rows_in([from_json(data)["columns"]]):
            yield row.replace(layers=by_step[row.step]) if row.step in by_step else row


def metrics_files(store: Store, head: Head) -> list[StoredFile]:
    """Lists the metrics files of the chunks that led to the latest checkpoint, oldest first."""
    return _follow_parents(store, head, ledger_outline(store, head), lambda checkpoint: checkpoint.metrics)


def rows_in(chunks: Iterable[Columns]) -> Iterator[StepRow]:
    for columns in chunks:
        for values in zip(*columns.values(), strict=True):
            yield StepRow.model_validate(dict(zip(columns, values, strict=True)))
