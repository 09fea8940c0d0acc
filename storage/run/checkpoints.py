"""A checkpoint's manifest, and how a checkpoint is completed, copied and checked.

A checkpoint is a folder of tensor files with a manifest, `checkpoint.json`. The manifest holds the hash of each tensor
file, and the ledger holds the hash of the manifest, so every byte is checked when it is read. An uploaded folder counts
for nothing until a ledger entry commits it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...core.config.schema import StoredConfig
from ...core.errors import DamagedCheckpointError, DamagedError
from ...core.order.segments import segment_of
from ...core.records import Machine, Record, StepRow, StepState
from ..store import Store, StoredFile, digest_of, seal, urls
from ..store.transfers import LARGE_FILES_AT_ONCE, overlapped
from . import layout
from .history import save_rows
from .state import Checkpoint, Plan, RunState
from .vitals import Vitals


class Saved(Record):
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
    config: StoredConfig
    model_sha256: str
    plan: Plan
    machine: Machine
    step_seconds: float
    """Total time of all the steps up to this one."""
    saved: Saved
    vitals: Vitals | None = None


def complete_upload(
    store: Store,
    state: RunState,
    checkpoint_id: str,
    step: int,
    saved: Saved,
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


def copy_checkpoint(parent: Store, saved: Saved, store: Store, checkpoint_id: str) -> Saved:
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
    with blaming(store, checkpoint):
        yield store.fetch_record(checkpoint.manifest, Manifest)


@contextmanager
def blaming(store: Store, checkpoint: Checkpoint) -> Iterator[None]:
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
