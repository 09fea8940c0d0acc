"""Makes an earlier checkpoint the latest, with all that it was trained under.

The history that a person's rollback leaves is set aside and not deleted, so that a mistyped step can be undone.
"""

import itertools
from typing import NamedTuple

from ...core.config.contract import with_contract
from ...core.errors import DamagedCheckpointError, DamagedError
from ...core.order.mixture import shifts
from ...core.order.segments import first_step_where, segment_of
from ...core.order.skips import Skips, lapsed, skips_for
from ...core.text import counted
from ...data.dataset.manifest import read_manifest
from ...storage.run import history, layout
from ...storage.run.checkpoints import Manifest, check_intact
from ...storage.run.health_summary import HealthSummary, after_evaluation
from ...storage.run.ledger import open_run, read_entry
from ...storage.run.plan import Plan
from ...storage.run.state import Checkpoint, LeftHistory, RunState
from ...storage.store import Store
from ..setup.amendments import amendments_between
from ..setup.effects import SKIPS_LAPSE
from ..setup.init_from import open_origin
from ..setup.planning import planned, upgraded
from ..setup.retiming import Terms, retimed


class RolledBack(NamedTuple):
    state: RunState
    undone: list[str]
    """The amendments that came after the target."""
    notes: list[str]
    """Sentences on what the skipped batches and a lowered rate come to."""


def rolled_back(store: Store, state: RunState, target: Checkpoint | None, skip_batches: int = 0) -> RolledBack:
    """The state at `target`, once its files have been checked. None is the start.

    Skipped batches stay skipped, and a rate that a recovery has lowered stays low.
    """
    manifest = check_intact(store, target) if target else None
    return restored(store, state, manifest, skip_batches)


def restored(
    store: Store, state: RunState, manifest: Manifest | None, skip_batches: int = 0, *, is_made_up: bool = False
) -> RolledBack:
    """The state at the checkpoint that has this manifest.

    With `is_made_up`, a run that is counted in epochs replaces the batches that it skips here from the next epoch.
    """
    data = layout.data_store(store, state.config)
    state = upgraded(state, data)
    earlier = _at_checkpoint(state, manifest) if manifest else _at_the_start(store, state)
    earlier = upgraded(earlier, data)
    assert state.plan
    assert earlier.plan
    step = earlier.step
    then = Terms(earlier.config, earlier.plan)
    rate = state.config.train.optimizer.lr
    peak = state.plan.timeline.peak
    keeps_lower_rate = then.config.train.optimizer.lr == rate and peak < then.plan.timeline.peak
    if keeps_lower_rate:
        then = then.with_peak(peak)
    skips = tuple(dict.fromkeys((*then.plan.skips, *state.plan.skips)))  # in order, and each only once
    dataset = read_manifest(data, then.plan.manifest)

    def skipping(skips: Skips) -> Plan:
        _, plan = planned(then.config, then.plan.replace(skips=skips), step, then.plan.manifest, dataset)
        return plan

    # The batches to skip are those that would come next once the earlier skips are applied.
    new_skips = skips_for(skipping(skips).segments, step, skip_batches, skips)
    plan = skipping(skips + tuple(skip.replace(is_made_up=is_made_up) for skip in new_skips))
    plan = retimed(then, Terms(then.config, plan), step)
    undone = amendments_between(earlier, state)
    notes = _describe_skips(then.plan, plan, step)
    if lapsed(plan.segments, plan.skips) - lapsed(state.plan.segments, state.plan.skips):
        notes.append(SKIPS_LAPSE)
    if keeps_lower_rate:
        notes.append(f"The peak learning rate stays at {peak * rate:.3g}, to which a recovery has lowered it.")
    if (earlier.tasks_step or 0) > step:
        earlier = earlier.replace(tasks={}, tasks_step=None)
    earlier = earlier.replace(plan=plan.replace(tasks=state.plan.tasks), tasks_given_up_at=None)
    return RolledBack(earlier, undone, notes)


def fallen_back(store: Store, state: RunState) -> RolledBack:
    """Rolls back to the newest intact checkpoint before the latest."""
    state = state.replace(returned_to_slot=None)
    for candidate in reversed(state.checkpoints[:-1]):
        try:
            return rolled_back(store, state, candidate)
        except DamagedCheckpointError:
            continue
    if len(state.checkpoints) == 1 and state.checkpoints[0].parent is None and not state.starts_midway:
        return rolled_back(store, state, None)  # only the first chunk is lost
    raise DamagedError(
        f"No checkpoint of {store.url} is intact.",
        "If this is a copy, finish copying it; else restore a checkpoint from a backup. Nothing was deleted.",
    )


def returned_to(store: Store, state: RunState, left: LeftHistory) -> RunState:
    """The state as it was when a rollback left that history, with those of its checkpoints that are still stored."""
    read = read_entry(store, left.slot)
    if not read:
        raise DamagedError(
            f"{store.url}/{layout.entry_path(left.slot)} is damaged, and it has the state from before the rollback.",
            "Restore it from a copy. Nothing was changed.",
        )
    then = read.entry.state
    assert then.plan
    stored = {checkpoint.id for checkpoint in (*state.checkpoints, *left.checkpoints)}
    return _undoing(state, then.time.steps).replace(
        config=with_contract(state.config, then.config),
        plan=then.plan.replace(tasks=state.plan.tasks if state.plan else ()),
        checkpoints=tuple(checkpoint for checkpoint in then.checkpoints if checkpoint.id in stored),
        left_histories=tuple(other for other in state.left_histories if other != left),
        returned_to_slot=left.slot,
        origins=then.origins,
        rewound=then.rewound,
        recovery_phase=then.recovery_phase if then.recoveries == state.recoveries else None,
        vitals=then.vitals,
        machine=then.machine,
        tasks=then.tasks,
        tasks_step=then.tasks_step,
    )


def setting_aside(before: RunState, after: RunState, slot: int) -> RunState:
    """`after`, with a way back to `before`, which the entry in `slot` holds."""
    kept = {checkpoint.id for checkpoint in after.checkpoints}
    needed = tuple(each for each in before.checkpoints if each.id not in kept or each == before.latest)
    return after.replace(left_histories=(*after.left_histories, LeftHistory(slot=slot, checkpoints=needed)))


def _at_checkpoint(state: RunState, manifest: Manifest) -> RunState:
    target = next(kept for kept in state.checkpoints if kept.id == manifest.id)
    return _undoing(state, manifest.step_seconds).replace(
        config=with_contract(state.config, manifest.config),
        plan=manifest.plan,
        vitals=_vitals_at(target, manifest),
        machine=manifest.machine,  # `auto` then chooses what it had chosen there
        checkpoints=tuple(kept for kept in state.checkpoints if kept.step <= target.step),
    )


def _vitals_at(target: Checkpoint, manifest: Manifest) -> HealthSummary:
    vitals = manifest.vitals or HealthSummary(since_step=target.step)
    if not target.evaluation:
        return vitals
    return after_evaluation(vitals, target.step, target.evaluation, target.validation_text)


def _at_the_start(store: Store, state: RunState) -> RunState:
    head, _ = open_run(store)
    first = history.state_at_first_commit(store, head) or state
    if state.origins and state.checkpoints:
        open_origin(state.origins[0])  # This raises if the initial weights can no longer be read.
    return _undoing(state, 0.0).replace(
        config=with_contract(state.config, first.config),
        plan=first.plan,
        machine=first.machine,
        checkpoints=(),
        vitals=HealthSummary(),
        rewound=state.rewound or bool(state.checkpoints),
    )


def _undoing(state: RunState, kept_seconds: float) -> RunState:
    """Counts the time of the steps beyond `kept_seconds` as redone."""
    undone = state.time.steps - kept_seconds
    return state.replace(faults=0, time=state.time.plus(steps=-undone, redone=undone))


def _describe_skips(restored: Plan, plan: Plan, step: int) -> list[str]:
    """Batches are numbered by the steps that they had when the target was committed."""
    was = segment_of(restored.segments, step + 1)
    now = segment_of(plan.segments, step + 1)
    position = sum(now.positions_after(step))
    notes = []
    skipped = first_step_where(lambda later: sum(was.positions_after(later)) >= position, step) - step
    in_all = f"{counted(skipped, 'batch', 'batches')} in all {'is' if skipped == 1 else 'are'} skipped here."
    if any(step < shift <= step + skipped for shift in shifts(restored.segments)):
        notes.append(f"{in_all} The mixture still shifts where data.weight_schedule says.")
    elif skipped:
        notes.append(f"Step {step + 1:,} trains on the batch that was that of step {step + skipped + 1:,}: {in_all}")
    for earlier, later in itertools.pairwise(plan.segments):
        jumps = earlier.positions_after(later.after_step) != later.positions_after(later.after_step)
        if jumps and earlier.seq_len == later.seq_len and step < later.after_step < plan.total_steps:
            notes.append(f"The batches that were skipped after step {later.after_step:,} stay skipped.")
    if plan.total_steps != restored.total_steps:
        notes.append(f"The run ends at step {plan.total_steps:,}, in place of {restored.total_steps:,}.")
    return notes
