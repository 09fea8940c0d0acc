"""Task 5: uploads a chunk's snapshot, and commits it.

The files go to a new folder, which nothing reads until a ledger entry names it. That one entry is the commit, so a kill
at any moment leaves either the whole checkpoint or the one before. With `chunk.overlap` this task runs in the
background, while the next chunk trains.
"""

from ..monitoring.cost import overhead
from ..monitoring.events import Paced
from ..runtime.session.checkpointer import Checkpointer
from ..runtime.session.recorder import Recorder
from ..storage.run.state import Checkpoint
from .task import pipeline_task
from .train_chunk import TrainedChunk


@pipeline_task("checkpoint-upload", "checkpoint-upload {chunk.step}")
def checkpoint_upload(chunk: TrainedChunk, checkpointer: Checkpointer, recorder: Recorder) -> Checkpoint | None:
    """Returns None if the chunk has nothing to save."""
    if chunk.snapshot is None:
        return None
    upload = checkpointer.upload(chunk.snapshot)
    committed = recorder.commit(upload, chunk.machine, chunk.parameters)
    recorder.publish(committed)
    recorder.publish(Paced(overhead(recorder.state)))
    recorder.delete_dropped_checkpoints()
    recorder.roll_up(upload)
    return committed.checkpoint
