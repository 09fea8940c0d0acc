"""Completes an upload with what is known about it, ready to be committed."""

from collections.abc import Sequence

from ...core.records import Machine, StepRow
from ...storage.dataset.order import segment_of
from ...storage.run import layout
from ...storage.run.checkpoints import Manifest, Saved
from ...storage.run.history import save_rows
from ...storage.run.state import Checkpoint, RunState
from ...storage.store import Store, digest_of, seal
from .loop import evaluation_due


def describe(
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
    )
    return Checkpoint(
        id=checkpoint_id,
        parent=manifest.parent,
        step=step,
        tokens=manifest.tokens,
        weights_sha256=saved.weights_sha256,
        manifest=store.put(f"{layout.checkpoint_folder(checkpoint_id)}/checkpoint.json", seal(manifest)),
        metrics=save_rows(store, checkpoint_id, rows),
        evaluation_due=evaluation_due(state.config, state.plan, step),
        has_average=bool(saved.average),
    )
