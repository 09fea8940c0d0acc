"""Says that a run has diverged, and how it goes on from its last healthy checkpoint."""

import shlex
from contextlib import suppress

from ...core.config import Config
from ...core.config.contract import differences
from ...core.errors import DamagedError, DivergedError
from ...core.presets import optimizer_for
from ...storage.dataset.order import tokens_after
from ...storage.run.checkpoints import Manifest
from ...storage.run.stability import WINDOW_STEPS
from ...storage.run.state import RunState
from ...storage.store import Store

_RATE_KEYS = ("train.optimizer.", "train.schedule.", "train.clip_norm")


def divergence_error(store: Store, state: RunState) -> DivergedError:
    assert state.vitals
    stability = state.vitals.stability
    cause = (
        f"Training diverged: the loss rose from {stability.level:.2f} after step {stability.healthy_step:,}, "
        f"and is {state.vitals.losses.recent:,.2f} at step {state.step:,}."
    )
    return DivergedError(cause, f"{way_back(store, state)}\nTo train on as it is, set train.on_divergence to continue.")


def way_back(store: Store, state: RunState) -> str:
    """Gives the commands to go on with. A rollback alone would repeat the same steps, so they change something."""
    assert state.plan
    assert state.vitals
    run = shlex.quote(store.url)
    healthy, manifest = state.last_healthy, None
    with suppress(DamagedError):
        manifest = store.fetch_record(healthy.manifest, Manifest) if healthy else None
    if not manifest:
        if state.starts_midway:
            return "No checkpoint from before that is kept. Start again, with a lower train.optimizer.lr."
        rollback = f"milepost rollback {shlex.quote(f'{store.url}@0')}"
        return (
            "No checkpoint from before that is kept. To start again at a lower rate, run:\n"
            f"  {rollback}\n  {_train_at_a_lower_rate(run, state.config)}"
        )

    opening = f"Step {manifest.step:,} is the last healthy checkpoint, and is kept."
    rollback = f"milepost rollback {shlex.quote(f'{store.url}@{manifest.step}')}"
    changes = differences(manifest.config, state.config)
    undone = list(map(str, changes))
    if manifest.plan.manifest != state.plan.manifest:
        undone.append("the change of data")
    if undone:
        opening += f" Going back to it undoes the amendment ({'; '.join(undone)})."
    if any(change.key.startswith(_RATE_KEYS) for change in changes):
        return f"{opening} Run:\n  {rollback}\n  milepost train {run}"

    # A rollback counts batches in the size that it restores.
    last_suspect = min(state.vitals.stability.healthy_step + WINDOW_STEPS, state.step)
    suspect_tokens = tokens_after(state.plan.segments, last_suspect) - manifest.tokens
    batches = -(-suspect_tokens // manifest.config.train.step_tokens)
    return (
        f"{opening} To go on from it past the batches where the rise began, and at a lower rate, run:\n"
        f"  {rollback} --skip-batches {batches}\n  {_train_at_a_lower_rate(run, manifest.config)}"
    )


def _train_at_a_lower_rate(run: str, config: Config) -> str:
    """Half of a rate that is far too high would diverge again, so the default is the most."""
    optimizer = config.train.optimizer
    lr = min(optimizer.lr / 2, optimizer_for(optimizer.name, config.model.hidden)["lr"])
    return f"milepost train {run} --amend --set train.optimizer.lr={lr:g}"
