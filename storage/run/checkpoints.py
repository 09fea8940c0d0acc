"""A checkpoint's manifest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...core.config.schema import StoredConfig
from ...core.errors import DamagedCheckpointError, DamagedError
from ...core.records import Machine, Record, StepRow, StepState
from ..dataset.order import segment_of
from ..store import Store, StoredFile, digest_of, seal
from ..store.transfers import overlapped
from . import layout
from .history import save_rows
from .state import Checkpoint, Plan, RunState
from .vitals import Vitals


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

    @property
    def files_to_export(self) -> tuple[StoredFile, ...]:
        return self.weights + self.average


class Manifest(Record):
    """`checkpoint.json`. The ledger has its hash, and it has the hash of every other file."""

    format_version = 3

    id: str
    parent: str | None
    step: int
    tokens: int
    data_position: tuple[int, ...]
    """This many rows have been taken from each part of the mixture."""
    config: StoredConfig
    model_sha256: str
    plan: Plan
    machine: Machine
    step_seconds: float
    """All the steps up to this one took this long."""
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
    """Uploads the manifest and the metrics, which with the tensors make the checkpoint whole."""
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
    def copy(file: StoredFile) -> StoredFile:
        path = f"{layout.checkpoint_folder(checkpoint_id)}/{file.path.rpartition('/')[2]}"
        store.fetch(copied := store.copy(parent, file, path))  # a server's copy is only trusted once it is hashed
        return copied

    parts = {
        name: tuple(overlapped(copy, getattr(saved, name), at_once=4)) for name in ("weights", "optimizer", "average")
    }
    return saved.replace(**parts)


@contextmanager
def reading(store: Store, checkpoint: Checkpoint) -> Iterator[Manifest]:
    with blaming(store, checkpoint):
        yield store.fetch_record(checkpoint.manifest, Manifest)


@contextmanager
def blaming(store: Store, checkpoint: Checkpoint) -> Iterator[None]:
    """Damage found inside is reported as damage to this checkpoint."""
    try:
        yield
    except DamagedError as error:
        raise DamagedCheckpointError(
            error.cause,
            f"Step {checkpoint.step} cannot be used. `milepost verify {store.url}` shows which steps are intact.",
        ) from None


def check_intact(store: Store, checkpoint: Checkpoint, *, with_optimizer: bool = True) -> Manifest:
    with reading(store, checkpoint) as manifest:
        files = manifest.saved.files if with_optimizer else manifest.saved.files_to_export
        for _ in overlapped(lambda file: len(store.fetch(file)), files, at_once=4):
            pass
    return manifest
