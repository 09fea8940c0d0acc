"""A checkpoint's manifest."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...core.config import Config
from ...core.errors import DamagedCheckpointError, DamagedError
from ...core.records import Machine, Record, StepState
from ..store import Store, StoredFile
from ..store.transfers import overlapped
from .state import Checkpoint, Plan


class Saved(Record):
    """What the trainer uploaded."""

    weights: tuple[StoredFile, ...]
    optimizer: tuple[StoredFile, ...]
    average: tuple[StoredFile, ...] = ()
    weights_sha256: str
    carried: StepState
    """The trainer's `step_state`. This name is stored."""

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return self.weights + self.optimizer + self.average


class Manifest(Record):
    """`checkpoint.json`. The ledger has its hash, and it has the hash of every other file."""

    format_version = 2

    id: str
    parent: str | None
    step: int
    tokens: int
    data_position: tuple[int, ...]
    """Rows taken from each part of the mixture."""
    config: Config
    model_sha256: str
    plan: Plan
    machine: Machine
    step_seconds: float
    """Spent in all the steps up to this one."""
    saved: Saved


@contextmanager
def reading(store: Store, checkpoint: Checkpoint) -> Iterator[Manifest]:
    """Damage found inside is reported as damage to this checkpoint."""
    try:
        yield store.fetch_record(checkpoint.manifest, Manifest)
    except DamagedError as error:
        raise DamagedCheckpointError(
            error.cause,
            f"Step {checkpoint.step} cannot be used. `milepost verify {store.url}` shows which steps are intact.",
        ) from None


def check_intact(store: Store, checkpoint: Checkpoint) -> Manifest:
    with reading(store, checkpoint) as manifest:
        for _ in overlapped(lambda file: len(store.fetch(file)), manifest.saved.files, at_once=4):
            pass
    return manifest
