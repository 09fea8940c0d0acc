"""Copies committed metrics to TensorBoard and to Weights & Biases.

Both are fed from the store and never from a step in flight. So they never show a step that a kill undid, and a step
that was committed just before a kill is sent at the next start. The catch is that they lag by up to one chunk.
"""

import importlib.util
import math
import re
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..core.config import Config, Log
from ..core.errors import missing_extra
from ..core.records import PER_LAYER_FIGURES, Evaluation, Record, StepRow
from ..storage.run import history
from ..storage.run.layout import TENSORBOARD
from ..storage.run.state import Checkpoint
from ..storage.store import seal
from . import names
from .reporters import CheckpointHistory

# TensorBoard reads files with `tfevents` in their name. The rest is a chunk's id and what the file holds.
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<chunk_id>\d{12}-[0-9a-f]{12})\.(train|validation)")
_WANDB_RECORD = "wandb.json"

Point = tuple[int, dict[str, float]]
"""A step, and its values by tag."""


def require_extras(log: Log) -> None:
    if log.tensorboard and not importlib.util.find_spec("tensorboardX"):
        raise missing_extra("tensorboard", "log.tensorboard")
    if log.wandb_project and not importlib.util.find_spec("wandb"):
        raise missing_extra("wandb", "log.wandb_project")


def _training_points(rows: Iterable[StepRow]) -> Iterator[Point]:
    for row in rows:
        values = {name: getattr(row, name) for name in ("loss", "lr", "grad_norm", "tokens", "tokens_per_second")}
        tagged = {f"train/{name}": value for name, value in values.items()}
        if row.layers:
            tagged["layers/max_output_logit"] = row.layers.max_output_logit
            for figure in PER_LAYER_FIGURES:
                by_layer = zip(row.layers.names, getattr(row.layers, figure), strict=True)
                tagged |= {f"layers/{figure}/{name.replace(' ', '_')}": value for name, value in by_layer}
        yield row.step, {tag: value for tag, value in tagged.items() if value is not None and math.isfinite(value)}


def _validation_point(step: int, evaluation: Evaluation) -> Point:
    values = evaluation.metrics | {f"loss/{source}": loss for source, loss in evaluation.loss_by_source.items()}
    return step, {f"validation/{name}": value for name, value in values.items()}


class TensorBoard:
    """Writes an event file for each chunk and each evaluation, so that those a rollback undoes can be deleted."""

    def __init__(self, checkpoint_history: CheckpointHistory) -> None:
        self._history = checkpoint_history
        self._present: set[str] | None = None
        """The names of the event files in the store, which is listed only once."""

    def catch_up(self) -> None:
        require_extras(Log(tensorboard=True))
        store = self._history.store
        chunks = self._history.chunks()
        if self._present is None:
            self._present = set(filter(_EVENT_FILE.fullmatch, store.names(TENSORBOARD)))
        self._delete_undone(chunks)
        for chunk in chunks:
            self._write(f"{chunk.id}.train", _training_points(history.rows(store, [chunk])))
            if chunk.evaluation:
                self._write(f"{chunk.id}.validation", [_validation_point(chunk.step, chunk.evaluation)])

    def _delete_undone(self, chunks: Sequence[Checkpoint]) -> None:
        """Deletes the files of chunks that are no longer in the run's history."""
        assert self._present is not None
        if not chunks:
            return
        ids = {chunk.id for chunk in chunks}
        for name in sorted(self._present):
            match = _EVENT_FILE.fullmatch(name)
            # A file beyond our latest chunk may be that of a process which has taken the run over.
            if match and match["chunk_id"] not in ids and match["chunk_id"] < chunks[-1].id:
                self._history.store.delete(f"{TENSORBOARD}/{name}")
                self._present.remove(name)

    def _write(self, suffix: str, points: Iterable[Point]) -> None:
        assert self._present is not None
        name = f"events.out.tfevents.{suffix}"
        if name in self._present:
            return
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

        with tempfile.TemporaryDirectory() as folder:
            writer = RecordWriter(f"{folder}/events")
            now = time.time()
            writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for step, values in points:
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
                writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
            writer.close()
            self._history.store.write(f"{TENSORBOARD}/{name}", Path(folder, "events").read_bytes())
        self._present.add(name)


class _Sent(Record):
    """What a W&B run has been given. It is kept in the store, since W&B's offline mode cannot be asked."""

    project: str
    run_id: str
    chunk: str | None = None
    """The id of the last chunk whose steps were sent."""
    evaluated: tuple[int, ...] = ()
    """The steps whose evaluations were sent."""


class WeightsAndBiases:
    """W&B cannot take steps back, so after a rollback the history goes to a new W&B run in the same group."""

    def __init__(self, checkpoint_history: CheckpointHistory, config: Config) -> None:
        self._history = checkpoint_history
        self._config = config
        self._sent: _Sent | None = None
        self._run: Any = None

    def catch_up(self) -> None:
        project = str(self._config.log.wandb_project)
        require_extras(Log(wandb_project=project))
        store = self._history.store
        chunks = self._history.chunks()
        # None stands for no chunk sent, so an id's index is the number of chunks that were sent.
        ids: list[str | None] = [None, *(chunk.id for chunk in chunks)]
        sent = self._sent or store.read_record(_WANDB_RECORD, _Sent)
        if not sent or sent.project != project or sent.chunk not in ids:
            self.close()
            sent = _Sent(project=project, run_id=secrets.token_hex(8))
        self._sent = sent
        for chunk in chunks[ids.index(sent.chunk) :]:
            self._send(list(_training_points(history.rows(store, [chunk]))), chunk=chunk.id)
        evaluated = set(sent.evaluated)
        for chunk in chunks:
            if chunk.evaluation and chunk.step not in evaluated:
                point = _validation_point(chunk.step, chunk.evaluation)
                self._send([point], evaluated=(*self._sent.evaluated, chunk.step))

    def close(self) -> None:
        run = self._run
        self._run = None
        if run:
            run.finish()

    def _send(self, points: Iterable[Point], **progress: object) -> None:
        """Logs the points, and then stores `progress`, which has the fields of `_Sent` that change."""
        assert self._sent
        if not self._run:
            self._run = self._open(self._sent)
        for step, values in points:
            self._run.log({"step": step, **values})
        self._sent = self._sent.replace(**progress)
        self._history.store.write(_WANDB_RECORD, seal(self._sent))

    def _open(self, sent: _Sent) -> Any:
        import wandb

        url = self._history.store.url
        run = wandb.init(
            project=sent.project,
            id=sent.run_id,
            name=names.label(url),
            group=names.key(url),
            config=self._config.model_dump(mode="json"),
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off"),
        )
        # W&B's own step may only grow, which would drop an evaluation that is logged after later steps.
        run.define_metric("*", step_metric="step")
        return run
