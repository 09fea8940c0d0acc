"""Reads a run without changing it: its status, its metrics, and the rows of any step.

None of this claims the run, so it works from any machine while the run trains.
"""

import os
from collections.abc import Iterator

from ..core.errors import BadInputError
from ..core.records import IGNORE, STEP_COLUMNS, Funnel, Record, StepRow
from ..monitoring.stages import status_of_stages
from ..monitoring.status import Status, status_of
from ..runtime.cleanup.files import own_files
from ..runtime.setup.target import run_of
from ..storage.run import history, layout
from ..storage.run.ledger import open_run, read_unchecked_head
from ..storage.stages import read_stages
from ..storage.store import Store, open_store
from .training import Path


class BatchRows(Record):
    step: int
    rows: list[list[int]]
    """`seq_len` + 1 ids each."""
    is_target: list[list[bool]]
    """For each id but the first of its row, whether predicting it counts in the loss."""
    texts: list[str] | None
    """The decoded rows are null for a run without a tokenizer."""
    marked: tuple[str, ...] = ()
    """These are the rows for people. In one with a loss mask, ⟦ and ⟧ stand around the targets."""


def status(run: Path) -> Status:
    """The run's state, progress and checkpoints, and the size of its own files."""
    store = run_of(os.fspath(run))
    if stages := read_stages(store):
        whole = status_of_stages(store, stages)
        sized = tuple(stage.replace(bytes=_own_bytes(open_store(stage.run))) for stage in whole.stages)
        return whole.replace(stages=sized, bytes=sum(stage.bytes or 0 for stage in sized))
    head, state = open_run(store)
    return status_of(store, head, state).replace(bytes=sum(own_files(store.sizes(), state).values()))


def _own_bytes(store: Store) -> int:
    state = read_unchecked_head(store).state
    return sum(own_files(store.sizes(), state).values()) if state else 0


def funnel(run: Path) -> tuple[Funnel, ...]:
    """For each source, how many documents were read, filtered, copies, contaminated and kept, with examples.

    It is empty for data that is not prepared yet, or that an earlier release has prepared.
    """
    from ..data.corpus.inventory import Corpus
    from ..data.dataset.funnels import named_funnels
    from ..data.dataset.manifest import read_manifest

    store = run_of(os.fspath(run))
    _, state = open_run(store)
    if not state.plan:
        return ()
    data = layout.data_store(store, state.config)
    corpus = data.fetch_record(state.plan.corpus, Corpus)
    return tuple(named_funnels(state.config.data, corpus, read_manifest(data, state.plan.manifest)))


def metrics(run: Path) -> Iterator[StepRow]:
    """A row for each committed step, in order. They are streamed, so any number of them fits in memory."""
    store = run_of(os.fspath(run))
    head, _ = open_run(store)
    return history.rows_in(history.chunk_columns(store, history.metrics_files(store, head)))


def metrics_as_csv(run: Path) -> Iterator[str]:
    """Yields the header, and then the lines of a chunk at a time. No cell needs quotes."""
    store = run_of(os.fspath(run))
    head, _ = open_run(store)
    chunks = history.chunk_cells(store, history.metrics_files(store, head))
    names = STEP_COLUMNS
    yield ",".join(names)
    for cells in chunks:
        if cells:
            rows = zip(*(cells[name] for name in names), strict=True)
            yield "\n".join(map(",".join, rows))


def batch(run: Path, step: int) -> BatchRows:
    """The rows that `step` trained on, or will train on."""
    from ..data.dataset.batches import Batches
    from ..data.dataset.preview import marked_row
    from ..data.tokenizer.tokenizer import Tokenizer

    store = run_of(os.fspath(run))
    _, state = open_run(store)
    state.require_trainable(store.url)
    plan = state.plan
    if not plan:
        raise BadInputError(f"The data of {store.url} is not prepared yet.", f"Run: milepost prepare {store.url}")
    first = plan.segments[0].after_step + 1
    if not first <= step <= plan.total_steps:
        raise BadInputError(f"{store.url} has no step {step}.", f"Give a step from {first} to {plan.total_steps}.")
    data = layout.data_store(store, state.config)
    batches = Batches(data, plan.segments)
    try:
        found = batches.at(step, read_ahead=False)
    finally:
        batches.close()
    rows = found.rows.tolist()
    tokenizer = Tokenizer.fetch(data, plan.tokenizer)
    texts = [tokenizer.decode(row) for row in rows] if tokenizer else None
    is_target = found.targets != IGNORE
    marked = tuple(marked_row(ids, flags, tokenizer) for ids, flags in zip(found.rows, is_target, strict=True))
    return BatchRows(step=step, rows=rows, is_target=is_target.tolist(), texts=texts, marked=marked)
