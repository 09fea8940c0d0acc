"""A flow run's artifacts: dataset, health, progress, checkpoints, evaluations, samples and the loss curve."""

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
from ..core.text import counted, format_count, printable
from ..storage.run.history import chunk_columns
from ..storage.run.state import Checkpoint, RunState
from . import curves, names
from .events import Event, Prepared, Stepped
from .health import Activity, findings
from .reporters import CheckpointHistory

_TABLE_ROWS = 100
_CURVE_CHUNKS = 256
_CURVE_POINTS = 400
_REDRAW_SECONDS = 30


class _Content(NamedTuple):
    type: str
    description: str
    data: object


class Artifacts:
    """Each is created once in a flow run and then updated, so that a long run does not bury its page in them."""

    def __init__(self, checkpoint_history: CheckpointHistory, flow_run_id: UUID) -> None:
        self._history, self._flow_run_id = checkpoint_history, flow_run_id
        self._dataset: DatasetSummary | None = None
        self._live_step = 0
        self._sent: dict[str, tuple[UUID, _Content]] = {}
        self._losses: dict[str, curves.Values] = {}
        self._drawn: tuple[float, list[Checkpoint]] = -np.inf, []

    def __call__(self, event: Event) -> None:
        match event:
            case Prepared(dataset):
                self._dataset = dataset
            case Stepped(row):
                self._live_step = row.step

    def send(self, client: SyncPrefectClient, state: RunState, *, last: bool) -> None:
        for name, content in self._contents(state, last):
            if name not in self._sent:
                key = f"{name}-{names.key(self._history.store.url)}"
                artifact = ArtifactCreate(key=key, flow_run_id=self._flow_run_id, **content._asdict())
                self._sent[name] = client.create_artifact(artifact).id, content
            elif content != (sent := self._sent[name])[1]:
                client.update_artifact(sent[0], ArtifactUpdate(description=content.description, data=content.data))
                self._sent[name] = sent[0], content

    def _contents(self, state: RunState, last: bool) -> Iterator[tuple[str, _Content]]:
        if not self._dataset or not state.plan:
            return
        # A flow run's page shows only the descriptions, so they carry the main figures.
        documents, tokens = counted(self._dataset.documents, "document"), format_count(self._dataset.train_tokens)
        summary = f"{documents}, {tokens} training tokens."
        yield "dataset", _Content("markdown", summary, _describe(self._dataset))
        health = findings(self._history.store.url, state, Activity(held=True))
        if health or "health" in self._sent:
            summary = f"Needs a look: {', '.join(it.kind for it in health)}." if health else "All is well again."
            yield (
                "health",
                _Content("markdown", summary, "\n\n".join(verbatim(fill(it.message)) for it in health) or summary),
            )
        step, total = max(state.step, 0 if last else self._live_step), state.plan.total_steps
        if not step:
            return
        yield "progress", _Content("progress", f"Step {step:,} of {total:,}.", round(100 * step / total, 1))
        if not (chunks := self._history.chunks()):
            return
        summary = f"{len(state.checkpoints)} kept, the latest of step {state.step:,}."
        yield "checkpoints", _Content("markdown", summary, _checkpoints(state.checkpoints))
        if evaluated := [(chunk.step, chunk.evaluation) for chunk in reversed(chunks) if chunk.evaluation]:
            step, latest = evaluated[0]
            summary = f"Validation loss {latest.loss:.4f} at step {step:,}."
            yield "evaluations", _Content("markdown", summary, _evaluations(evaluated))
            if latest.samples:
                yield "samples", _Content("markdown", f"Text generated at step {step:,}.", _samples(latest))
        if chunks != self._drawn[1] and (last or time.monotonic() - self._drawn[0] > _REDRAW_SECONDS):
            yield "loss", _Content("markdown", f"The loss curve up to step {chunks[-1].step:,}.", self._draw(chunks))
            self._drawn = time.monotonic(), chunks

    def _draw(self, chunks: Sequence[Checkpoint]) -> str:
        """A long run is drawn from a sample of its chunks, which bounds what each flow run has to fetch."""
        stride = 1 << ((len(chunks) - 1) // _CURVE_CHUNKS).bit_length()
        chosen = {chunk.id: chunk for chunk in (*chunks[::stride], chunks[-1])}
        missing = [chunk for chunk in chosen.values() if chunk.id not in self._losses]
        fetched = chunk_columns(self._history.store, [chunk.metrics for chunk in missing])
        for chunk, columns in zip(missing, fetched, strict=True):
            self._losses[chunk.id] = np.array([columns["step"], columns["loss"]], float)
        self._losses = {name: self._losses[name] for name in chosen}
        training, validation = (curves.CurveBinner(chunks[-1].step, _CURVE_POINTS) for _ in range(2))
        for steps, losses in self._losses.values():
            training.add(steps, losses)
        scores = {chunk.step: chunk.evaluation.loss for chunk in chunks if chunk.evaluation}
        validation.add(list(scores), list(scores.values()))
        axes = curves.new_axes("step", (7, 3.6))
        curves.draw(axes, training.curve(), curves.COLOURS[0], label="training loss")
        if len((curve := validation.curve()).x):
            curves.draw(axes, curve, curves.COLOURS[1], label="validation loss", dots=True)
        axes.set_xlim(left=0)
        axes.legend(frameon=False, loc="upper right")
        # In Markdown, since under an image artifact the UI prints its whole URL.
        return f"![Loss by step]({curves.picture(axes)})"


def _describe(dataset: DatasetSummary) -> str:
    rows = {
        "Documents": dataset.documents,
        "Training tokens": dataset.train_tokens,
        "Validation tokens": dataset.validation_tokens,
        **{f"Left out: {reason}": count for reason, count in dataset.skipped_by_reason.items()},
    }
    return _table(["Fingerprint", f"`{dataset.fingerprint[:12]}`"], ([name, f"{n:,}"] for name, n in rows.items()))


def _checkpoints(kept: Sequence[Checkpoint]) -> str:
    rows = (
        [
            f"{checkpoint.step:,}",
            format_count(checkpoint.tokens),
            f"{checkpoint.evaluation.loss:.4f}" if checkpoint.evaluation else "-",
            f"`{checkpoint.weights_sha256[:12]}`",
        ]
        for checkpoint in reversed(kept[-_TABLE_ROWS:])
    )
    return _table(["Step", "Tokens", "Validation loss", "Weights"], rows)


def _evaluations(evaluated: Sequence[tuple[int, Evaluation]]) -> str:
    return _metrics_table([{"step": f"{step:,}"} | each.shown for step, each in evaluated[:_TABLE_ROWS]])


def describe_evaluation(checkpoint: str, evaluation: Evaluation | TaskEvaluation) -> str:
    tokens = {"tokens": f"{evaluation.tokens:,}"} if isinstance(evaluation, Evaluation) else {}
    return f"{verbatim(checkpoint)}\n\n{_metrics_table([evaluation.shown | tokens])}"


def _metrics_table(rows: Sequence[dict[str, str]]) -> str:
    names = dict.fromkeys(name for row in rows for name in row)
    return _table([name.capitalize() for name in names], ([row.get(name, "-") for name in names] for row in rows))


def _samples(evaluation: Evaluation) -> str:
    return "\n\n".join(verbatim(sample.prompt + sample.text) for sample in evaluation.samples)


def verbatim(text: str) -> str:
    """A Markdown block that nothing in `text` can end."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
