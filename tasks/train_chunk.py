"""Stage 4: trains a bounded number of steps from the latest commit."""

import signal

from ..core.records import Record
from .session.loop import Bounds, load
from .session.session import Job
from .stage import stage
from .trainer.protocol import Train


class Chunk(Record):
    """Steps that are in the trainer's memory, and not yet in the store."""

    after_step: int
    step: int
    worth_saving: bool

    @property
    def run_name(self) -> str:
        return f"train-chunk {self.after_step}-{self.step}"


@stage("train-chunk", "train-chunk {bounds.after_step}-{bounds.until_step}")
def train_chunk(job: Job, bounds: Bounds) -> Chunk:
    if job.writer.is_fenced(job.store):
        raise job.writer.fenced()
    load(job, job.state.latest)
    limit = job.stop.seconds_left(bounds.upload_seconds)
    trained = job.trainer.ask(Train(bounds.until_step, bounds.seconds, limit))
    job.stop.out_of_time = trained.out_of_time
    if trained.halted and not job.stop.signal:
        job.stop.signal = signal.SIGTERM  # another machine of the team was warned
    job.require_claim()
    return Chunk(
        after_step=bounds.after_step,
        step=bounds.after_step + len(job.rows),
        worth_saving=bool(job.rows) or not bounds.until_step,
    )
