"""A checkpoint's manifest, and how people name a checkpoint."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.config import Config
from ...core.errors import BadInputError, DamagedCheckpointError, DamagedError
from ...core.records import Machine, Record, StepState
from ..store import Store, StoredFile, open_store
from ..store.transfers import overlapped
from .ledger import open_run
from .retention import by_validation_loss
from .state import Checkpoint, Plan, RunState


class Saved(Record):
    """What the trainer uploaded."""

    weights: tuple[StoredFile, ...]
    optimizer: tuple[StoredFile, ...]
    average: tuple[StoredFile, ...] = ()
    weights_sha256: str
    carried: StepState

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return self.weights + self.optimizer + self.average


class Manifest(Record):
    """`checkpoint.json`. The ledger has its hash, and it has the hash of every other file."""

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


class Reference(NamedTuple):
    """`RUN`, `RUN@1200`, `RUN@best` or `RUN@average`."""

    run: str
    which: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        match = re.fullmatch(r"(.+)@(\d[\d_]*|best|latest|average)", text)
        return cls(match[1], match[2]) if match else cls(text, None)

    def choose(self, state: RunState) -> Checkpoint:
        kept = state.checkpoints
        if not kept:
            raise BadInputError(f"{self.run} has no checkpoint yet.", f"Train it: milepost train {self.run}")
        if self.which in (None, "latest", "average"):
            return kept[-1]
        if self.which == "best":
            matches = by_validation_loss(kept)
        else:
            matches = [checkpoint for checkpoint in kept if str(checkpoint.step) == str(self.which).replace("_", "")]
        if not matches:
            what = "no evaluated checkpoint" if self.which == "best" else f"no checkpoint at step {self.which}"
            raise BadInputError(
                f"{self.run} keeps {what}.", f"Choose one of the steps {', '.join(str(each.step) for each in kept)}."
            )
        return matches[0]

    def weights_in(self, manifest: Manifest) -> tuple[StoredFile, ...]:
        if self.which != "average":
            return manifest.saved.weights
        if not manifest.saved.average:
            raise BadInputError(
                f"{self.run} has no average at step {manifest.step}.",
                "With train.average set, it begins in the last stretch of the run.",
            )
        return manifest.saved.average

    def require_resumable(self) -> None:
        if self.which == "average":
            raise BadInputError(
                "An average has no optimizer state, so training cannot go on from it.",
                f"Start a new run with `init_from: {self.run}@average`.",
            )


def find_checkpoint(text: str) -> tuple[Store, Checkpoint]:
    reference = Reference.parse(text)
    store = open_store(reference.run)
    return store, reference.choose(open_run(store)[1])
