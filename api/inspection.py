"""Reads a run without changing it."""

import os
from collections.abc import Iterator

from ..core.errors import BadInputError
from ..core.records import IGNORE, Record, StepRow
from ..monitoring.status import Status, status_of
from ..runtime.cleanup.files import own_files
from ..runtime.setup.target import run_of
from ..storage.run import history, layout
from ..storage.run.ledger import open_run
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
    store = run_of(os.fspath(run))
    head, state = open_run(store)
    return status_of(store, head, state).replace(bytes=sum(own_files(store.sizes(), state).values()))


def metrics(run: Path) -> Iterator[StepRow]:
    """A row for each committed step, in order. They are streamed, so any number of them fits in memory."""
    store = run_of(os.fspath(run))
    return history.rows_in(history.chunk_columns(store, history.metrics_files(store, open_run(store)[0])))


def metrics_as_csv(run: Path) -> Iterator[str]:
    """Yields the header, and then the lines of a chunk at a time. No cell needs quotes."""
    store, names = run_of(os.fspath(run)), list(StepRow.model_fields)
    chunks = history.chunk_cells(store, history.metrics_files(store, open_run(store)[0]))
    yield ",".join(names)
    for cells in filter(None, chunks):
        yield "\n".join(map(",".join, zip(*(cells[name] for name in names), strict=True)))


def batch(run: Path, step: int) -> BatchRows:
    """The rows that `step` trained on, or will train on."""
    from ..data.dataset.batches import Batches
    from ..data.dataset.preview import marked_row
    from ..data.tokenizer.tokenizer import Tokenizer

    store = run_of(os.fspath(run))
    (state := open_run(store)[1]).require_trainable(store.url)
    if not (plan := state.plan):
        raise BadInputError(f"The data of {store.url} is not prepared yet.", f"Run: milepost prepare {store.url}")
    if not (first := plan.segments[0].after_step + 1) <= step <= plan.total_steps:
        raise BadInputError(f"{store.url} has no step {step}.", f"Give a step from {first} to {plan.total_steps}.")
    data = layout.data_store(store, state.config)
    batches = Batches(data, plan.segments)
    try:
        found = batches.at(step, read_ahead=False)
    finally:
        batches.close()
    rows = found.rows.tolist()
    texts = list(map(tokenizer.decode, rows)) if (tokenizer := Tokenizer.fetch(data, plan.tokenizer)) else None
    is_target = found.targets != IGNORE
    marked = tuple(marked_row(ids, flags, tokenizer) for ids, flags in zip(found.rows, is_target, strict=True))
    return BatchRows(step=step, rows=rows, is_target=is_target.tolist(), texts=texts, marked=marked)
