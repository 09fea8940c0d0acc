"""A flow run's artifacts in Prefect: dataset, health, recoveries, progress, checkpoints, evaluations, samples and loss.

Each is created once in a flow run and then updated, so that a long run does not bury the page in them. The page lists
only their descriptions, so those carry the main figures. Text from a model or a corpus goes through `verbatim`, so that
it is never rendered as Markdown.
"""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from textwrap import fill
from typing import NamedTuple
from uuid import UUID

import numpy as np
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

from ..core.records import DatasetSummary, Evaluation, TaskEvaluation
from ..core.text import counted, format_count, format_duration, printable
from ..storage.run.accounts import Recovery
from ..storage.run.history import chunk_columns
from ..storage.run.state import Checkpoint, RunState
from . import curves, names
from .events import Event, Prepared, Stepped, WentBack
from .health import Activity, Finding, findings
from .reporters import CheckpointHistory

# A table shows only its latest rows, since all of it is sent again with every update.
_TABLE_ROWS = 100
# The loss curve is drawn from about this many chunks at most, which bounds what each flow run has to fetch.
_CURVE_CHUNKS = 256
# More points would not show in a picture of this size.
_CURVE_POINTS = 400
# Drawing takes CPU time from training, so it is done at most this often.
_REDRAW_SECONDS = 30
# Enough of a hash to tell two apart.
_HASH_DIGITS = 12


class _Content(NamedTuple):
    type: str
    description: str
    data: object


class _Sent(NamedTuple):
    artifact_id: UUID
    content: _Content


class Artifacts:
    """Listens to a session's events, and with each `send` brings the flow run's artifacts up to date."""

    def __init__(self, checkpoint_history: CheckpointHistory, flow_run_id: UUID) -> None:
        self._history = checkpoint_history
        self._flow_run_id = flow_run_id
        self._dataset: DatasetSummary | None = None
        self._live_step = 0
        self._sent: dict[str, _Sent] = {}
        self._losses: dict[str, curves.Values] = {}
        """The steps and losses of the chunks that were last drawn, by their id."""
        self._drawn_chunks: list[Checkpoint] = []
        self._drawn_at = -np.inf

    def __call__(self, event: Event) -> None:
        match event:
            case Prepared(dataset):
                self._dataset = dataset
            case Stepped(row):
                self._live_step = row.step
            case WentBack():
                self._live_step = 0

    def send(self, client: SyncPrefectClient, state: RunState, *, last: bool) -> None:
        """Creates or updates the artifacts that have changed. `last` marks the flow run's final call."""
        for name, content in self._contents(state, last):
            sent = self._sent.get(name)
            if not sent:
                key = f"{name}-{names.key(self._history.store.url)}"
                artifact = ArtifactCreate(key=key, flow_run_id=self._flow_run_id, **content._asdict())
                self._sent[name] = _Sent(client.create_artifact(artifact).id, content)
            elif content != sent.content:
                update = ArtifactUpdate(description=content.description, data=content.data)
                client.update_artifact(sent.artifact_id, update)
                self._sent[name] = _Sent(sent.artifact_id, content)

    def _contents(self, state: RunState, last: bool) -> Iterator[tuple[str, _Content]]:
        """Yields the name and content of each artifact that has something to show."""
        if not self._dataset or not state.plan:
            return
        yield "dataset", _dataset(self._dataset)
        health = findings(self._history.store.url, state, Activity(held=True))
        if health or "health" in self._sent:
            yield "health", _health(health)
        if state.recoveries:
            yield "recoveries", _recoveries(state.recoveries)

        # At the end, steps that were not committed are lost.
        step = state.step if last else max(state.step, self._live_step)
        if not step:
            return
        total = state.plan.total_steps
        yield "progress", _Content("progress", f"Step {step:,} of {total:,}.", round(100 * step / total, 1))

        chunks = self._history.chunks()
        if not chunks:
            return
        yield "checkpoints", _checkpoints(state)
        evaluated = [(chunk.step, chunk.evaluation) for chunk in reversed(chunks) if chunk.evaluation]
        if evaluated:
            yield "evaluations", _evaluations(evaluated)
            latest_step, latest = evaluated[0]
            if latest.samples:
                yield "samples", _samples(latest_step, latest)

        is_due = last or time.monotonic() - self._drawn_at > _REDRAW_SECONDS
        if is_due and chunks != self._drawn_chunks:
            yield "loss", _Content("markdown", f"The loss curve up to step {chunks[-1].step:,}.", self._draw(chunks))
            self._drawn_chunks = chunks
            self._drawn_at = time.monotonic()

    def _fetch_losses(self, chunks: Sequence[Checkpoint]) -> None:
        """Fills `_losses` from a sample of the chunks."""
        # The stride is a power of two, so that when it grows, the chunks that it picks have been fetched already.
        stride = 1 << ((len(chunks) - 1) // _CURVE_CHUNKS).bit_length()
        chosen = {chunk.id: chunk for chunk in (*chunks[::stride], chunks[-1])}
        missing = [chunk for chunk in chosen.values() if chunk.id not in self._losses]
        fetched = chunk_columns(self._history.store, [chunk.metrics for chunk in missing])
        for chunk, columns in zip(missing, fetched, strict=True):
            self._losses[chunk.id] = np.array([columns["step"], columns["loss"]], float)
        self._losses = {chunk_id: self._losses[chunk_id] for chunk_id in chosen}

    def _draw(self, chunks: Sequence[Checkpoint]) -> str:
        self._fetch_losses(chunks)
        training = curves.CurveBinner(chunks[-1].step, _CURVE_POINTS)
        for steps, losses in self._losses.values():
            training.add(steps, losses)
        validation = curves.CurveBinner(chunks[-1].step, _CURVE_POINTS)
        scores = {chunk.step: chunk.evaluation.loss for chunk in chunks if chunk.evaluation}
        validation.add(list(scores), list(scores.values()))

        axes = curves.new_axes("step", (7, 3.6))
        curves.draw(axes, training.curve(), curves.COLOURS[0], label="training loss")
        validation_curve = validation.curve()
        if len(validation_curve.x):
            curves.draw(axes, validation_curve, curves.COLOURS[1], label="validation loss", dots=True)
        axes.set_xlim(left=0)
        axes.legend(frameon=False, loc="upper right")
        # In Markdown, since under an image artifact the UI prints its whole URL.
        return f"![Loss by step]({curves.picture(axes)})"


def _dataset(dataset: DatasetSummary) -> _Content:
    counts = {
        "Documents": dataset.documents,
        "Training tokens": dataset.train_tokens,
        "Validation tokens": dataset.validation_tokens,
        **{f"Left out: {reason}": count for reason, count in dataset.skipped_by_reason.items()},
    }
    header = ["Fingerprint", f"`{dataset.fingerprint[:_HASH_DIGITS]}`"]
    rows = [[name, f"{count:,}"] for name, count in counts.items()]
    summary = f"{counted(dataset.documents, 'document')}, {format_count(dataset.train_tokens)} training tokens."
    return _Content("markdown", summary, _table(header, rows))


def _health(health: Sequence[Finding]) -> _Content:
    if not health:
        return _Content("markdown", "All is well again.", "All is well again.")
    summary = f"Needs a look: {', '.join(finding.kind for finding in health)}."
    return _Content("markdown", summary, "\n\n".join(verbatim(fill(finding.message)) for finding in health))


def _recoveries(recoveries: Sequence[Recovery]) -> _Content:
    count = counted(len(recoveries), "recovery", "recoveries")
    summary = f"{count} from a divergence, which cost {format_duration(sum(each.seconds for each in recoveries))}."
    return _Content("markdown", summary, "\n".join(f"- {each}" for each in recoveries[-_TABLE_ROWS:]))


def _checkpoints(state: RunState) -> _Content:
    rows = (
        [
            f"{checkpoint.step:,}",
            format_count(checkpoint.tokens),
            f"{checkpoint.evaluation.loss:.4f}" if checkpoint.evaluation else "-",
            f"`{checkpoint.weights_sha256[:_HASH_DIGITS]}`",
        ]
        for checkpoint in reversed(state.checkpoints[-_TABLE_ROWS:])
    )
    summary = f"{len(state.checkpoints)} kept, the latest of step {state.step:,}."
    return _Content("markdown", summary, _table(["Step", "Tokens", "Validation loss", "Weights"], rows))


def _evaluations(newest_first: Sequence[tuple[int, Evaluation]]) -> _Content:
    latest_step, latest = newest_first[0]
    rows = [{"step": f"{step:,}"} | evaluation.shown for step, evaluation in newest_first[:_TABLE_ROWS]]
    return _Content("markdown", f"Validation loss {latest.loss:.4f} at step {latest_step:,}.", _metrics_table(rows))


def _samples(step: int, evaluation: Evaluation) -> _Content:
    blocks = [verbatim(sample.shown) for sample in evaluation.samples]
    return _Content("markdown", f"Text generated at step {step:,}.", "\n\n".join(blocks))


def describe_evaluation(checkpoint: str, evaluation: Evaluation | TaskEvaluation) -> str:
    tokens = {"tokens": f"{evaluation.tokens:,}"} if isinstance(evaluation, Evaluation) else {}
    return f"{verbatim(checkpoint)}\n\n{_metrics_table([evaluation.shown | tokens])}"


def _metrics_table(rows: Sequence[dict[str, str]]) -> str:
    """Has a column for each metric that any row has."""
    columns = dict.fromkeys(column for row in rows for column in row)
    cells = [[row.get(column, "-") for column in columns] for row in rows]
    return _table([column.capitalize() for column in columns], cells)


def verbatim(text: str) -> str:
    """A Markdown code block that nothing in `text` can end, since its fence is longer than any run of backticks."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{printable(text)}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
