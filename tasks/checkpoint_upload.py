"""Stage 5: uploads the trainer's state, then commits it and the chunk's metrics with one ledger entry."""

import time

from ..core.errors import FencedError
from ..storage.dataset.order import segment_of
from ..storage.run import layout
from ..storage.run.checkpoints import Manifest, Saved
from ..storage.run.history import save_rows
from ..storage.run.state import Checkpoint
from ..storage.store import digest_of, seal
from .control.agenda import machine_change
from .control.chunking import evaluation_due
from .control.job import Job
from .history.events import Committed
from .stage import stage
from .train_chunk import Chunk
from .trainer.protocol import Save


@stage("checkpoint-upload", "checkpoint-upload {chunk.step}")
def checkpoint_upload(job: Job, chunk: Chunk) -> Checkpoint | None:
    if chunk.step == chunk.after_step:
        return None  # stopped before its first step
    assert job.machine
    started, checkpoint_id = time.monotonic(), job.writer.new_checkpoint_id()
    saved = job.trainer.ask(Save(checkpoint_id))
    checkpoint = _describe(job, chunk, checkpoint_id, saved)
    rows, seconds = tuple(job.rows), time.monotonic() - started
    state = job.booked(steps=job.uncommitted_seconds(), saving=seconds)
    state = state.replace(machine=job.machine, upload_seconds=seconds, step_seconds=rows[-1].seconds)
    try:
        job.writer.commit(checkpoint, state, machine_change(job.state.machine, job.machine))
    except FencedError:
        job.writer.abandon(checkpoint_id)
        raise
    job.rows.clear()
    job.chunks_committed += 1
    job.stop.count_chunk(len(rows))
    job.publish(Committed(checkpoint, rows, sum(file.size for file in saved.files), seconds))
    job.writer.sweep()
    return checkpoint


def _describe(job: Job, chunk: Chunk, checkpoint_id: str, saved: Saved) -> Checkpoint:
    """Uploads the manifest and the metrics, which with the tensors make the checkpoint whole."""
    assert job.machine
    state, segment = job.state, segment_of(job.plan.segments, chunk.step)
    manifest = Manifest(
        id=checkpoint_id,
        parent=state.latest.id if state.latest else None,
        step=chunk.step,
        tokens=segment.tokens_after(chunk.step),
        data_position=segment.positions_after(chunk.step),
        config=state.config,
        model_sha256=digest_of(state.config.model.model_dump(mode="json")),
        plan=job.plan,
        machine=job.machine,
        step_seconds=state.time.steps + job.uncommitted_seconds(),
        saved=saved,
    )
    return Checkpoint(
        id=checkpoint_id,
        parent=manifest.parent,
        step=manifest.step,
        tokens=manifest.tokens,
        weights_sha256=saved.weights_sha256,
        manifest=job.store.put(f"{layout.checkpoint_folder(checkpoint_id)}/checkpoint.json", seal(manifest)),
        metrics=save_rows(job.store, checkpoint_id, job.rows),
        evaluation_due=evaluation_due(state.config, job.plan, chunk.step),
    )
