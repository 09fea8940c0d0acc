"""Stage 5: uploads the trainer's state, then commits it and the chunk's metrics with one ledger entry."""

import time

from ..core.errors import FencedError
from ..storage.run.state import Checkpoint
from .session.describing import describe
from .session.loop import machine_change
from .session.session import Job
from .stage import stage
from .tracking.events import Committed
from .train_chunk import Chunk
from .trainer.protocol import Save


@stage("checkpoint-upload", "checkpoint-upload {chunk.step}")
def checkpoint_upload(job: Job, chunk: Chunk) -> Checkpoint | None:
    if not chunk.worth_saving:
        return None  # stopped before its first step
    assert job.machine
    started, checkpoint_id = time.monotonic(), job.writer.new_checkpoint_id()
    saved = job.trainer.ask(Save(checkpoint_id))
    checkpoint = describe(job.store, job.state, checkpoint_id, chunk.step, saved, job.machine, job.rows)
    rows, seconds = tuple(job.rows), time.monotonic() - started
    state = job.booked(steps=job.uncommitted_seconds(), saving=seconds)
    state = state.replace(machine=job.machine, upload_seconds=seconds, step_seconds=rows[-1].seconds if rows else 0.0)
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
