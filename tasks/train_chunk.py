"""Stage 4: trains a bounded number of steps from the latest commit."""

from ..core.records import Machine, Record
from .session.loop import Bounds
from .session.session import Session
from .stage import stage


class TrainedChunk(Record):
    """These steps are in the trainer's memory, and not yet in the store."""

    after_step: int
    step: int
    machine: Machine
    worth_saving: bool
    """This is false if the chunk was stopped before its first step."""
    overlaps: bool
    """This is true if a copy in host memory is uploading already, so that training can go on."""

    @property
    def run_name(self) -> str:
        return f"train-chunk {self.after_step}-{self.step}"


@stage("train-chunk", "train-chunk {bounds.after_step}-{bounds.until_step}")
def train_chunk(session: Session, bounds: Bounds) -> TrainedChunk:
    machine = session.load(session.state.latest)
    steps = session.train(bounds)
    return TrainedChunk(
        after_step=bounds.after_step,
        step=bounds.after_step + steps,
        machine=machine,
        worth_saving=bool(steps) or not bounds.until_step,
        overlaps=session.snapshot(steps),
    )
