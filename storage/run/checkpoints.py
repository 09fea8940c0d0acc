"""Checkpoints: their manifests, and the names that people give them.

A checkpoint is a folder of tensor files with a manifest, `checkpoint.json`. The manifest holds the hash of each tensor
file, and the ledger holds the hash of the manifest, so every byte is checked when it is read. An uploaded folder counts
for nothing until a ledger entry commits it.

A name such as `RUN@1200` or `RUN@best` is resolved against the checkpoints that the run keeps now. So `RUN@best` is the
best of those, and it warns if a better one has been deleted.
"""

import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pydantic import model_validator

from ...core.config import Config
from ...core.errors import BadInputError, DamagedCheckpointError, DamagedError
from ...core.order.segments import segment_of
from ...core.records import Machine, Record, StepRow, StepState
from ..store import Store, StoredFile, digest_of, seal, urls
from ..store.transfers import LARGE_FILES_AT_ONCE, overlapped
from . import layout
from .formats import upgrade_manifest
from .health_summary import HealthSummary
from .history import lineage, save_rows
from .ledger import Head
from .plan import Plan
from .retention import best_of, rankings
from .state import Checkpoint, LeftHistory, RunState

log = logging.getLogger(__name__)


class SavedState(Record):
    """The tensor files that the trainer uploaded, and the rest of its state."""

    weights: tuple[StoredFile, ...]
    optimizer: tuple[StoredFile, ...]
    average: tuple[StoredFile, ...] = ()
    weights_sha256: str
    carried: StepState
    """The trainer's `step_state`. The field keeps this name because stored runs have it."""

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return self.weights + self.optimizer + self.average

    @property
    def files_to_export(self) -> tuple[StoredFile, ...]:
        return self.weights + self.average


class Manifest(Record):
    """The content of `checkpoint.json`."""

    format_version = 3

    id: str
    parent: str | None
    step: int
    tokens: int
    data_position: tuple[int, ...]
    """Number of rows taken so far from each part of the mixture."""
    config: Config
    model_sha256: str
    plan: Plan
    machine: Machine
    step_seconds: float
    """Total time of all the steps up to this one."""
    saved: SavedState
    vitals: HealthSummary | None = None

    _upgrade = model_validator(mode="before")(upgrade_manifest)


def complete_upload(
    store: Store,
    state: RunState,
    checkpoint_id: str,
    step: int,
    saved: SavedState,
    machine: Machine,
    rows: Sequence[StepRow],
) -> Checkpoint:
    """Uploads the manifest and the metrics after the tensors. Returns the checkpoint, ready to be committed."""
    assert state.plan
    segment = segment_of(state.plan.segments, step)
    manifest = Manifest(
        id=checkpoint_id,
        parent=state.latest.id if state.latest else None,
        step=step,
        tokens=segment.tokens_after(step),
        data_position=segment.positions_after(step),
        config=state.config,
        model_sha256=digest_of(state.config.model.model_dump(mode="json")),
        plan=state.plan,
        machine=machine,
        step_seconds=state.time.steps + sum(row.seconds for row in rows),
        saved=saved,
        vitals=state.vitals,
    )
    return Checkpoint(
        id=checkpoint_id,
        parent=manifest.parent,
        step=step,
        tokens=manifest.tokens,
        weights_sha256=saved.weights_sha256,
        manifest=store.put(f"{layout.checkpoint_folder(checkpoint_id)}/checkpoint.json", seal(manifest)),
        metrics=save_rows(store, checkpoint_id, rows),
        evaluation_due=state.evaluates_at(step),
        has_average=bool(saved.average),
    )


def copy_checkpoint(parent: Store, saved: SavedState, store: Store, checkpoint_id: str) -> SavedState:
    """Copies the tensor files of `saved` from the run `parent` into a new checkpoint folder in `store`."""
    folder = layout.checkpoint_folder(checkpoint_id)

    def copy(file: StoredFile) -> StoredFile:
        copied = store.copy(parent, file, f"{folder}/{urls.basename(file.path)}")
        store.fetch(copied)  # A copy that the server made is trusted only once it has passed its hash.
        return copied

    def copy_all(files: Sequence[StoredFile]) -> tuple[StoredFile, ...]:
        return tuple(overlapped(copy, files, LARGE_FILES_AT_ONCE))

    return saved.replace(
        weights=copy_all(saved.weights), optimizer=copy_all(saved.optimizer), average=copy_all(saved.average)
    )


@contextmanager
def reading(store: Store, checkpoint: Checkpoint) -> Iterator[Manifest]:
    """Yields the checkpoint's manifest. Damage found in the block is reported as damage to this checkpoint."""
    with blaming_checkpoint(store, checkpoint):
        yield store.fetch_record(checkpoint.manifest, Manifest)


@contextmanager
def blaming_checkpoint(store: Store, checkpoint: Checkpoint) -> Iterator[None]:
    """Turns a DamagedError in the block into a DamagedCheckpointError, so that callers can try an earlier step."""
    try:
        yield
    except DamagedError as error:
        raise DamagedCheckpointError(
            error.cause,
            f"Step {checkpoint.step} cannot be used. `milepost verify {store.url}` shows which steps are intact.",
        ) from None


def check_intact(store: Store, checkpoint: Checkpoint, *, with_optimizer: bool = True) -> Manifest:
    """Downloads and hashes the checkpoint's files. Raises DamagedCheckpointError if one is missing or damaged."""

    def check(file: StoredFile) -> None:
        store.fetch(file)

    with reading(store, checkpoint) as manifest:
        files = manifest.saved.files if with_optimizer else manifest.saved.files_to_export
        list(overlapped(check, files, LARGE_FILES_AT_ONCE))
    return manifest


_REFERENCE = re.compile(r"(?P<run>.+)@(?:(?P<step>\d[\d_]*)(?P<average>:average)?|(?P<word>best|latest|average))")


class Reference(NamedTuple):
    """`RUN`, `RUN@1200`, `RUN@best`, `RUN@average` or `RUN@1200:average`."""

    run: str
    which: str | None
    """A step in digits, `best`, `latest` or `average`. None if the name is only the run."""
    average: bool = False

    @classmethod
    def parse(cls, text: str) -> "Reference":
        match = _REFERENCE.fullmatch(text)
        if not match:
            return cls(text, None)
        if match["step"]:
            step = int(match["step"].replace("_", ""))
            return cls(match["run"], str(step), average=bool(match["average"]))
        return cls(match["run"], match["word"], average=match["word"] == "average")

    def choose(self, store: Store, head: Head) -> Checkpoint:
        """Returns the checkpoint that is meant. Raises BadInputError if the run keeps no such checkpoint."""
        kept = head.state.checkpoints if head.state else ()
        if head.state and self.history_in(head.state):
            raise BadInputError(
                f"A rollback has set step {self.which} of {self.run} aside.",
                f"Return to it first: milepost rollback {shlex.quote(f'{self.run}@{self.which}')}",
            )
        if not kept:
            raise BadInputError(f"{self.run} has no checkpoint yet.", f"Train it: milepost train {self.run}")
        if self.which in (None, "latest"):
            return kept[-1]
        if self.which == "average":
            return self._newest_average(kept)
        if self.which == "best":
            best = best_of(kept)
            if not best:
                raise self._not_kept("no evaluated checkpoint", kept)
            with suppress(DamagedError):  # The warning needs old entries, and the checkpoint does not.
                best_ever = rankings(lineage(store, head))[0][0]
                _warn_if_better(best, best_ever)
            return best
        for checkpoint in kept:
            if str(checkpoint.step) == self.which:
                return checkpoint
        raise self._not_kept(f"no checkpoint at step {self.which}", kept)

    def _not_kept(self, what: str, kept: tuple[Checkpoint, ...]) -> BadInputError:
        steps = ", ".join(str(checkpoint.step) for checkpoint in kept)
        return BadInputError(f"{self.run} keeps {what}.", f"Choose one of the steps {steps}.")

    def history_in(self, state: RunState) -> LeftHistory | None:
        """Finds the latest history that a rollback left and that has this step. None if the run keeps the step."""

        def has_the_step(checkpoints: tuple[Checkpoint, ...]) -> bool:
            return any(str(checkpoint.step) == self.which for checkpoint in checkpoints)

        if has_the_step(state.checkpoints):
            return None
        return next((left for left in reversed(state.left_histories) if has_the_step(left.checkpoints)), None)

    def _newest_average(self, kept: tuple[Checkpoint, ...]) -> Checkpoint:
        """A run that was extended has no average until it nears its new end. That of its earlier end is used then."""
        latest = kept[-1]
        # Where `has_average` is unknown, there may be one.
        earlier_ends = [each for each in kept if each.finished and each.has_average is not False]
        if latest.has_average is not False or not earlier_ends:
            return latest
        log.warning("Step %d has no average, so this is the average of step %d.", latest.step, earlier_ends[-1].step)
        return earlier_ends[-1]

    def weights_in(self, manifest: Manifest) -> tuple[StoredFile, ...]:
        if not self.average:
            return manifest.saved.weights
        if not manifest.saved.average:
            raise BadInputError(
                f"{self.run} has no average at step {manifest.step}.",
                "With train.average set, it begins in the last stretch of the run.",
            )
        return manifest.saved.average

    def identity_in(self, manifest: Manifest) -> str:
        """Returns the hash by which the origin of another run knows these weights."""
        return digest_of([file.sha256 for file in self.weights_in(manifest)])

    def require_resumable(self) -> None:
        if self.average:
            raise BadInputError(
                "An average has no optimizer state, so training cannot go on from it.",
                f"Start a new run with `init_from: {self.run}@average`.",
            )


def _warn_if_better(chosen: Checkpoint, best: Checkpoint) -> None:
    assert chosen.evaluation
    assert best.evaluation
    if best.evaluation.loss < chosen.evaluation.loss:
        log.warning(
            "The best step was %d, with validation loss %.4f, but its checkpoint is no longer kept. This is step %d, "
            "with %.4f. Set keep.best: 1 to keep the best checkpoint.",
            best.step,
            best.evaluation.loss,
            chosen.step,
            chosen.evaluation.loss,
        )
