"""Task 4: trains a chunk of steps from the latest checkpoint, and takes a snapshot of the result.

A chunk is the most that a kill can cost. The trainer keeps its state in memory from one chunk to the next, so only the
first chunk of a session, or one after a fault, loads anything. Nothing is committed here: that is the next task.
"""

from ..core.records import Machine, Record
from ..runtime.session.checkpointer import Checkpointer
from ..runtime.session.loop import ChunkBounds, Snapshot, may_overlap
from ..runtime.session.recorder import Recorder
from ..runtime.session.stop import Stop
from ..runtime.session.trainer_proxy import TrainerProxy
from .task import pipeline_task


class TrainedChunk(Record):
    """Steps that are trained, and not yet in the ledger."""

    after_step: int
    step: int
    out_of_time: bool
    snapshot: Snapshot | None
    """What is to be saved. It is None if the chunk was stopped before its first step, or a recovery will undo it."""
    machine: Machine
    parameters: int | None

    @property
    def run_name(self) -> str:
        return f"train-chunk {self.after_step}-{self.step}"


@pipeline_task("train-chunk", "train-chunk {bounds.after_step}-{bounds.until_step}")
def train_chunk(
    bounds: ChunkBounds, trainer: TrainerProxy, checkpointer: Checkpointer, recorder: Recorder, stop: Stop
) -> TrainedChunk:
    checkpointer.load(recorder.state.latest)

    limit_seconds = stop.budget().seconds_before(bounds.upload_seconds)
    trained = trainer.train(bounds.until_step, bounds.seconds, limit_seconds)

    checkpointer.wait()  # The chunk before may still be uploading.
    if trained.halted and not trainer.has_diverged:
        stop.preempt()  # The signal may have gone to another machine of the run.

    snapshot = None
    saves_initial_weights = bounds.until_step == 0
    is_abandoned = trainer.has_diverged and recorder.state.recovers_from(trainer.vitals)
    if (trained.steps or saves_initial_weights) and not is_abandoned:
        goes_on = not (trained.out_of_time or trainer.has_diverged)
        overlaps = goes_on and may_overlap(recorder.state, checkpointer.committed, stop.budget(), trained.steps)
        snapshot = checkpointer.snapshot(trained.steps, copy=overlaps)

    assert trainer.machine
    return TrainedChunk(
        after_step=bounds.after_step,
        step=bounds.after_step + trained.steps,
        out_of_time=trained.out_of_time,
        snapshot=snapshot,
        machine=trainer.machine,
        parameters=trainer.parameters,
    )
