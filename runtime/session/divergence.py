"""What a run does when it has diverged: it recovers by itself, or fails with the commands for a person to run.

A recovery is two entries in the ledger. `go_back` returns to a checkpoint from before the trouble. The run then trains
as it did before, up to the step that the losses have chosen. There `apply_remedy` skips the batches around the onset,
and after a relapse also lowers the learning rate. Only which checkpoint is loaded depends on the chunks, so the weights
come out the same whatever their length. A kill before the first entry just leads to the same divergence again.

storage/run/health_summary.py says when a run has diverged, and `RunState.return_step` how far it goes back.
"""

import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress

from ...core.config import Config
from ...core.config.contract import differences
from ...core.config.loading import as_options
from ...core.errors import DamagedCheckpointError, DamagedError, DivergedError
from ...core.order.segments import segment_of, tokens_after
from ...core.order.skips import skips_ahead
from ...core.records import StepRow, Timeline
from ...data.dataset.manifest import read_manifest
from ...model.training.schedule import peak_for
from ...monitoring.causes import lower_rates
from ...monitoring.cost import price_of, spent
from ...monitoring.events import WentBack
from ...storage.run import history, layout
from ...storage.run.accounts import Recovery
from ...storage.run.checkpoints import Manifest, blaming_checkpoint, check_intact
from ...storage.run.health_summary import WINDOW_STEPS, HealthSummary
from ...storage.run.ledger import read_ledger_head
from ...storage.run.retention import best_of
from ...storage.run.state import MOST_RECOVERIES, LeftHistory, RunState
from ...storage.store import Store
from ...storage.sweeps import is_arm
from ..setup.amendments import amended, amendments_between, judged_afresh
from ..setup.planning import planned
from ..setup.retiming import Terms
from .claim import HeldClaim
from .recorder import Recorder
from .rollback import restored
from .trainer_proxy import TrainerProxy

log = logging.getLogger(__name__)

# Bad data shows within this many periods. A rise that took longer crept up, and skipping all of it would not help.
_MOST_SUSPECT_PERIODS = 4
# Bad data may go on after the last step that was seen, so this many periods more are skipped.
_UNSEEN_PERIODS = 2
# A rate that has grown by more than this factor since the loss last fell is what stopped it from falling.
_CLEAR_RATE_RISE = 1.25
# A pretrained model's loss stops falling at the start of any warm-up. So one try leaves at least this share of a rate.
_DEEPEST_CUT = 0.1
# An amendment of these settings is the likely cause of a divergence that follows it.
_RATE_KEYS = ("train.optimizer.", "train.schedule.", "train.clip_norm")


# Recovering.


def go_back(claim: HeldClaim, trainer: TrainerProxy, recorder: Recorder, vitals: HealthSummary) -> None:
    """Chooses the remedy, and returns to a checkpoint. `vitals` is as of the step that showed the divergence."""
    writer = claim.writer
    store = writer.store
    state = writer.state
    attempt = state.recovery_attempt(vitals)
    step = state.return_step(vitals)
    onset_step = max(vitals.stability.onset_step, step + 1)
    rate = None
    if attempt > 1 and not _shows_bad_data(state, vitals, step, _rows_after(step, claim)):
        step, rate = _step_and_lower_rate(state, vitals, onset_step)

    step, manifest = _way_back(store, state, vitals, step)
    rows = _rows_after(step, claim)
    last_step = vitals.stability.diverged_at or (rows[-1].step if rows else state.step)
    rows = [row for row in rows if row.step <= last_step]
    earlier = _going_on_from(store, _without_skips_after(step, state), manifest)
    seconds = state.time.steps - earlier.time.steps + claim.uncommitted_seconds
    recovery = Recovery(
        slot=writer.next_slot,
        attempt=attempt,
        onset_step=min(onset_step, last_step),
        last_step=last_step,
        healthy_loss=vitals.stability.level,
        diverged_loss=vitals.losses.recent if vitals.stability.diverged_at else None,
        step=step,
        checkpoint_step=earlier.step,
        skipped_batches=_batches_to_skip(state, step, rows),
        peak_lr=None if rate is None else _peak_lr(state, step, rate),
        seconds=seconds,
        cost=price_of(state, seconds),
        metrics=history.save_rows(store, writer.new_checkpoint_id(), rows),
    )
    earlier = _keeping_good_models(state, earlier, writer.entry.slot)
    earlier = earlier.replace(recoveries=(*state.recoveries, recovery), recovery_phase="returning")
    recorder.record("rollback", spent(earlier, redone=claim.uncommitted_seconds), str(recovery))
    trainer.forget_uncommitted_steps()
    log.warning("Training diverged, and recovers (try %d of %d). %s", attempt, MOST_RECOVERIES, recovery)
    recorder.publish(WentBack(earlier.latest))


def apply_remedy(store: Store, recorder: Recorder) -> None:
    """The run's latest checkpoint must be the step that the recovery returns to."""
    state = recorder.state
    assert state.latest
    assert state.plan
    with blaming_checkpoint(store, state.latest):
        manifest = store.fetch_record(state.latest.manifest, Manifest)
    recovery = state.recoveries[-1]
    if recovery.peak_lr is not None:
        peak = min(state.plan.timeline.peak, recovery.peak_lr / state.config.train.optimizer.lr)
        state = state.replace(plan=Terms(state.config, state.plan).with_peak(peak).plan)
    state = _going_on_from(store, state, manifest, recovery.skipped_batches)
    recorder.record("amend", state.replace(recovery_phase="applied"), f"To recover, the run {recovery.remedy}.")


def _way_back(store: Store, state: RunState, vitals: HealthSummary, step: int) -> tuple[int, Manifest | None]:
    """Returns `step` if it can be reached, and the newest intact checkpoint up to it. None is the initial weights."""
    oldest = state.checkpoints[0] if state.checkpoints else None
    if oldest and oldest.step > step:
        # A run that was not set to recover has kept nothing so early, and a branch or an import never had it.
        is_healthy = oldest.step <= vitals.stability.healthy_step
        if state.starts_midway or (is_healthy and oldest.parent):
            step = oldest.step
    candidates = [checkpoint for checkpoint in state.checkpoints if checkpoint.step <= step]
    for checkpoint in reversed(candidates):
        try:
            return step, check_intact(store, checkpoint)
        except DamagedCheckpointError as error:
            log.warning("%s", error.cause)
    if candidates:
        raise DivergedError(
            f"Training diverged after step {vitals.stability.healthy_step:,}, and no checkpoint up to step {step:,} is "
            "intact, so the run cannot go back by itself.",
            f"Restore one from a copy. `milepost verify {shlex.quote(store.url)}` shows which steps are intact.",
        )
    return step, None


def _rows_after(step: int, claim: HeldClaim) -> list[StepRow]:
    """Returns the metrics of the later steps, whether or not they were committed."""
    store = claim.writer.store
    checkpoint = next((kept for kept in reversed(claim.writer.state.checkpoints) if kept.step <= step), None)
    rows: list[StepRow] = []
    with suppress(DamagedError):  # Old entries and metrics must not stop the training.
        rows += (row for row in history.rows_since(store, read_ledger_head(store), checkpoint) if row.step > step)
    return rows + [row for row in claim.uncommitted_rows if row.step > step]


def _batches_to_skip(state: RunState, step: int, rows: Sequence[StepRow]) -> int:
    # How many steps follow the last that changed the weights depends on whether a save came first.
    last_applied = max((row.step for row in rows if not row.skipped), default=step)
    period = state.scale.period_steps
    return min(last_applied - step, _MOST_SUSPECT_PERIODS * period) + _UNSEEN_PERIODS * period


def _shows_bad_data(state: RunState, vitals: HealthSummary, step: int, rows: Sequence[StepRow]) -> bool:
    """Says whether healthy weights did badly on the very first batch after a skip, and the loss never came down.

    The learning rate has had no part in that loss. Lowering it would slow the rest of the run for nothing.
    """
    stability = vitals.stability
    if not rows or stability.healthy_step != step - 1:
        return False
    loss = rows[0].loss
    return loss is not None and stability.is_above_limit(loss, state.scale)


def _step_and_lower_rate(state: RunState, vitals: HealthSummary, onset_step: int) -> tuple[int, float]:
    """Halves the rate at the onset. Under a rising rate, the onset is where the loss stopped falling."""
    assert state.plan
    rate = Terms(state.config, state.plan).rate_after(onset_step - 1)
    gain = vitals.stability.last_gain
    if not gain or rate <= _CLEAR_RATE_RISE * gain.lr:
        return state.return_step(vitals), rate / 2
    return state.warmup_return_step(vitals), max(gain.lr / 2, _DEEPEST_CUT * rate)


def _peak_lr(state: RunState, step: int, rate: float) -> float:
    """Returns the peak under which no step after `step` has a higher rate than this."""
    plan = state.plan
    assert plan
    train = state.config.train
    lr = train.optimizer.lr
    return lr * peak_for(rate / lr, train.schedule, step + 1, plan.total_steps, plan.timeline)


def _without_skips_after(step: int, state: RunState) -> RunState:
    """Drops the skips that earlier recoveries made after `step`. Going back so far blames the rate, not the data."""
    assert state.plan
    ahead = {skip for _, skip in skips_ahead(segment_of(state.plan.segments, step + 1), step, state.plan.skips)}
    skips = tuple(skip for skip in state.plan.skips if not (skip.is_made_up and skip in ahead))
    return state.replace(plan=state.plan.replace(skips=skips))


def _going_on_from(store: Store, state: RunState, manifest: Manifest | None, skip_batches: int = 0) -> RunState:
    """Rolls back to the checkpoint that has this manifest, but keeps the run's settings and its earlier remedies."""
    assert state.plan
    if not state.checkpoints:
        return state
    earlier = restored(store, state.replace(returned_to_slot=None), manifest, skip_batches, is_made_up=True).state
    assert earlier.plan
    changed_keys = [change.key for change in differences(earlier.config, state.config)]
    if earlier.plan.manifest != state.plan.manifest:
        changed_keys.append("data")
    if changed_keys:
        dataset = read_manifest(layout.data_store(store, state.config), state.plan.manifest)
        if manifest:
            earlier = amended(store, earlier, state.config, state.plan.manifest, dataset).state
            earlier = judged_afresh(earlier, changed_keys)
        else:
            unplanned = state.plan.replace(segments=(), timeline=Timeline(), shortening=None)
            config, plan = planned(state.config, unplanned, 0, state.plan.manifest, dataset)
            earlier = earlier.replace(config=config, plan=plan)

    # What was prepared for the present settings stays, and only the steps are laid out anew.
    assert earlier.plan
    plan = state.plan.replace(
        segments=earlier.plan.segments,
        skips=earlier.plan.skips,
        total_steps=earlier.plan.total_steps,
        shortening=earlier.plan.shortening,
        timeline=earlier.plan.timeline.replace(peak=state.plan.timeline.peak),
    )
    return earlier.replace(config=state.config, plan=plan)


def _keeping_good_models(before: RunState, after: RunState, slot: int) -> RunState:
    """Sets aside those checkpoints of the abandoned steps that only `prune` may remove. `before` is in `slot`."""
    good = [best_of(before.checkpoints), before.last_healthy, *(kept for kept in before.checkpoints if kept.finished)]
    lost = tuple(kept for kept in before.checkpoints if kept in good and kept not in after.checkpoints)
    if not lost:
        return after
    # It goes first, since `rollback --undo` returns to the last.
    return after.replace(left_histories=(LeftHistory(slot=slot, checkpoints=lost), *after.left_histories))


# Failing.


def failure(store: Store, state: RunState, vitals: HealthSummary, error: DivergedError | None = None) -> DivergedError:
    """Returns the error that ends the run. `error` is the trainer's, if its numbers are no longer finite."""
    if error:
        # Steps may turn non-finite long after the loss has risen, and then the latest commit is no way back.
        has_risen = state.vitals is not None and state.vitals.stability.is_high
        cause = error.cause
        remedy = _advice(store, state) if has_risen else error.remedy
    else:
        assert state.vitals
        stability = state.vitals.stability
        cause = (
            f"Training diverged: the loss rose from {stability.level:.2f} after step {stability.healthy_step:,}, "
            f"and is {state.vitals.losses.recent:,.2f} at step {state.step:,}."
        )
        remedy = f"{_advice(store, state)}\nTo train on as it is, set train.on_divergence to continue."
    if state.config.train.on_divergence == "recover":
        cause += f" The run has gone back {MOST_RECOVERIES} times in a row, and none of them helped for long."
    elif not is_arm(store):
        remedy += "\nTo have the run go back by itself, train it with --set train.on_divergence=recover."
    diagnose = f"milepost diagnose {shlex.quote(store.url)} {vitals.stability.onset_step}"
    return DivergedError(cause, f"{remedy}\nTo see the batch at which it began, run: {diagnose}")


def _advice(store: Store, state: RunState) -> str:
    """Gives the commands to go on with. A rollback alone would repeat the same steps, so they change something."""
    assert state.plan
    assert state.vitals
    run = shlex.quote(store.url)
    peak = state.plan.timeline.peak
    manifest = _last_healthy_manifest(store, state)
    if not manifest:
        if state.starts_midway:
            return "No checkpoint from before that is kept. Start again, with a lower train.optimizer.lr."
        rollback = f"milepost rollback {shlex.quote(f'{store.url}@0')}"
        return (
            "No checkpoint from before that is kept. To start again at a lower rate, run:\n"
            f"  {rollback}\n  {_train_at_a_lower_rate(run, state.config, peak)}"
        )

    opening = f"Step {manifest.step:,} is the last healthy checkpoint, and is kept."
    rollback = f"milepost rollback {shlex.quote(f'{store.url}@{manifest.step}')}"
    undone = amendments_between(manifest, state)
    if undone:
        opening += f" Going back to it undoes the amendment ({'; '.join(undone)})."
    if any(change.key.startswith(_RATE_KEYS) for change in differences(manifest.config, state.config)):
        return f"{opening} Run:\n  {rollback}\n  milepost train {run}"

    # A rollback counts batches in the size that it restores.
    last_suspect = min(max(state.vitals.stability.healthy_step, manifest.step) + WINDOW_STEPS, state.step)
    suspect_tokens = tokens_after(state.plan.segments, last_suspect) - manifest.tokens
    batches = math.ceil(suspect_tokens / manifest.config.train.step_tokens)
    return (
        f"{opening} To go on from it past the batches where the rise began, and at a lower rate, run:\n"
        f"  {rollback} --skip-batches {batches}\n  {_train_at_a_lower_rate(run, manifest.config, peak)}"
    )


def _last_healthy_manifest(store: Store, state: RunState) -> Manifest | None:
    healthy = state.last_healthy
    if not healthy:
        return None
    try:
        return store.fetch_record(healthy.manifest, Manifest)
    except DamagedError:
        return None


def _train_at_a_lower_rate(run: str, config: Config, peak: float) -> str:
    settings = lower_rates(peak * config.train.optimizer.lr, config)
    return f"milepost train {run} --amend {as_options(settings)}"
