"""Applies a changed config to a run that has trained, which is what --amend asks for.

The steps so far keep their batches, and those to come are laid out anew. The schedules go on from where they stand
(retiming.py), and effects.py says what that does. Nothing is written here, so a change can be shown before it is made.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...core.config import Config
from ...core.config.contract import differences
from ...core.errors import DamagedError
from ...core.order.segments import total_steps
from ...data.dataset.manifest import Dataset
from ...storage.run.checkpoints import Manifest
from ...storage.run.health_summary import afresh
from ...storage.run.plan import Plan
from ...storage.run.state import Checkpoint, RunState
from ...storage.store import Store
from .effects import effects_of
from .planning import planned, require_future
from .retiming import Terms, keeps_its_length, retimed

# After a change to one of these, the same weights have another training loss, or a noisier one.
_KEYS_THAT_MOVE_THE_LOSS = ("data", "model", "train.seq_len", "train.batch_tokens", "train.ffn_dropout")


class Amended(NamedTuple):
    state: RunState
    effects: list[str]
    """Sentences on what the amendment does to the data and the schedules."""


def amended(store: Store, state: RunState, config: Config, manifest: str, dataset: Dataset) -> Amended:
    """Returns `state` as it goes on under `config`, on the dataset whose manifest is at `manifest`."""
    assert state.plan
    stored = Terms(state.config, state.plan)
    step = state.step
    wanted = Terms(*planned(config, state.plan.replace(shortening=None), step, manifest, dataset))
    if not differences(stored.config, wanted.config) and manifest == stored.plan.manifest:
        if stored.plan.shortening:
            wanted = Terms(*planned(config, state.plan, step, manifest, dataset))
        return Amended(state.replace(config=wanted.config, plan=wanted.plan), [])
    # A run that has shortened itself gets the length that is now asked for. Its limits are applied to that later.
    require_steps_left(stored, wanted, step, dataset)
    trained = trained_under(store, state.checkpoints[-1], stored)
    state = with_plan(state.replace(config=wanted.config), retimed(trained, wanted, step))
    effects = effects_of(stored, state, step)
    if state.checkpoints[-1].finished and config.keep.finished and stored.plan.total_steps == step:
        average = f", and its average as @{step}:average" if stored.config.train.average else ""
        effects.append(f"The finished model is kept as @{step}{average}.")
    return Amended(state, effects)


def amendments_between(before: RunState | Manifest, after: RunState) -> list[str]:
    """Names what was amended from one to the other, which is what going back would undo."""
    changes = [str(change) for change in differences(before.config, after.config)]
    if before.plan and after.plan and before.plan.manifest != after.plan.manifest:
        changes.append("the change of data")
    return changes


def judged_afresh(state: RunState, changed_keys: Iterable[str]) -> RunState:
    """Starts the health summary again after an amendment, and gives a run that had to recover all its tries again."""
    same_data = not any(key.startswith(_KEYS_THAT_MOVE_THE_LOSS) for key in changed_keys)
    phase = None if state.recovery_phase == "applied" else state.recovery_phase
    return state.replace(vitals=afresh(state.vitals, state.step, same_data=same_data), recovery_phase=phase)


def trained_under(store: Store, latest: Checkpoint, stored: Terms) -> Terms:
    """Returns the terms of the last trained step. Schedules go on from those, and not from an unused amendment."""
    with suppress(DamagedError):  # Training will fall back to an earlier checkpoint.
        manifest = store.fetch_record(latest.manifest, Manifest)
        # Only the run's plan is sure to name the streams, since a manifest's plan is never upgraded.
        segments = stored.plan.segments if manifest.plan.manifest == stored.plan.manifest else manifest.plan.segments
        trained = Terms(manifest.config, manifest.plan.replace(segments=segments))
        # A recovery may have lowered the rate at this very step.
        return trained.with_peak(min(manifest.plan.timeline.peak, stored.plan.timeline.peak))
    return stored


def require_steps_left(before: Terms, after: Terms, step: int, dataset: Dataset) -> None:
    """Refuses a length in tokens, epochs or words that the run has passed. It would end with its rate undecayed."""
    if not step or after.plan.total_steps > step or keeps_its_length(before, after):
        return
    segments = before.plan.segments
    words = dataset.at(after.config.train.seq_len).train_words
    if total_steps(after.config, segments, step - 1, words) < step:
        require_future(min(step - 1, total_steps(after.config, segments, segments[0].after_step, words)), step)
    last = after.plan.segments[-1]
    if before.plan.total_steps > step and not after.config.train.steps and last.streams != segments[-1].streams:
        require_future(min(step - 1, total_steps(after.config, (last,), 0, words)), step)


def with_plan(state: RunState, plan: Plan) -> RunState:
    """Marks the old end of a run that is extended, and drops due evaluations if no validation text is left."""
    checkpoints = list(state.checkpoints)
    if state.trained and plan.total_steps > state.step:
        checkpoints[-1] = checkpoints[-1].replace(finished=True)
    if not plan.can_evaluate:
        checkpoints = [kept.replace(evaluation_due=bool(kept.evaluation)) for kept in checkpoints]
    return state.replace(plan=plan, checkpoints=tuple(checkpoints))
