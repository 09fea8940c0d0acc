"""Stage 5: uploads the trainer's state, then commits it and the chunk's metrics with one ledger entry."""

import time

from ..storage.run.state import Checkpoint
from .session.session import Session
from .stage import stage
from .train_chunk import TrainedChunk


@stage("checkpoint-upload", "checkpoint-upload {chunk.step}")
def checkpoint_upload(session: Session, chunk: TrainedChunk) -> Checkpoint | None:
    if not chunk.worth_saving:
        return None
    started = time.monotonic()
    checkpoint_id, saved = session.upload()
    return session.commit_checkpoint(checkpoint_id, saved, chunk.step, chunk.machine, started)
