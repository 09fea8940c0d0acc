"""Stage 5: uploads the trainer's state, then commits it and the chunk's metrics with one ledger entry."""

from ..storage.run.state import Checkpoint
from .session.session import Session
from .stage import stage
from .train_chunk import TrainedChunk


@stage("checkpoint-upload", "checkpoint-upload {chunk.step}")
def checkpoint_upload(session: Session, chunk: TrainedChunk) -> Checkpoint | None:
    return session.commit_checkpoint(chunk.step, chunk.machine) if chunk.worth_saving else None
