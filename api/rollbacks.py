"""Takes a run back to an earlier checkpoint, or forward again to the history that a rollback left."""

import logging
import os
from contextlib import ExitStack
from typing import NamedTuple

from ..core.errors import BadInputError, FencedError
from ..monitoring.status import Status, released_status, status_of
from ..runtime.setup.target import run_of
from ..storage.run.checkpoints import Reference, check_intact
from ..storage.run.ledger import Head, open_run
from ..storage.run.state import RunState
from ..storage.store import Store
from .training import Path

log = logging.getLogger(__name__)


class _Move(NamedTuple):
    state: RunState
    note: str
    """This goes in the ledger."""
    warnings: list[str]


def rollback(checkpoint: Path, *, skip_batches: int = 0, take_over: bool = False, undo: bool = False) -> Status:
    """Makes `checkpoint` the latest, with its contract, and leaves the run paused.

    Later checkpoints are set aside until `prune`. `undo` takes a run, and returns to the history that the last
    rollback left. `skip_batches` passes over the data that came next, and adds to what was skipped before.
    """
    from ..runtime.session.claim import holding, require_free

    reference = Reference.parse(os.fspath(checkpoint))
    if skip_batches < 0:
        raise BadInputError(f"Cannot skip {skip_batches} batches.", "Give 0 or more.")
    if undo and (reference.which or skip_batches):
        raise BadInputError("--undo takes neither a step nor --skip-batches.", "Run: milepost rollback RUN --undo")
    reference.require_resumable()
    store = run_of(reference.run)
    while True:
        head, state = open_run(store)
        state.require_trainable(store.url)
        if not take_over:
            require_free(store, head)
        # This comes before the claim, so that a damaged target changes nothing.
        move = _undoing(store, head, state) if undo else _going_back(store, head, state, reference, skip_batches)
        if not move and not state.claim and (undo or state.phase == "paused"):
            log.info("There is no rollback to undo." if undo else "The run is there already.")
            return status_of(store, head, state)

        claimed = state if undo and not move else state.replace(phase="paused", error=None)
        with ExitStack() as stack:
            try:
                hold = stack.enter_context(holding(store, head, state.config, claimed))
            except FencedError:
                continue  # Only a lost claim is tried again. After the entry, that would skip the batches twice.
            if move:
                phase = "complete" if undo and move.state.finished else "paused"
                moved = move.state.replace(claim=hold.writer.state.claim, phase=phase, error=None)
                hold.writer.append("rollback", moved, move.note)
        for warning in move.warnings if move else ():
            log.warning("%s", warning)
        return released_status(store.url, hold.writer.state)


def _going_back(store: Store, head: Head, state: RunState, reference: Reference, skip_batches: int) -> _Move | None:
    """Returns None if the run is there already. The claim, in the next slot, will hold the state that is left."""
    from ..runtime.session.rollback import returned_to, rolled_back, setting_aside

    start = state.replace(returned_to_slot=None)
    if left := reference.history_in(state):
        start = returned_to(store, state, left)
    is_the_start = reference.which == "0" and start.plan and not start.starts_midway
    if is_the_start and all(kept.step for kept in start.checkpoints):
        target = None
    else:
        target = next(kept for kept in start.checkpoints if str(kept.step) == reference.which) if left else None
        target = target or reference.choose(store, head)
    earlier, undone, notes = rolled_back(store, start, target, skip_batches)
    if (earlier.checkpoints, earlier.config, earlier.plan) == (state.checkpoints, state.config, state.plan):
        return None

    if left:
        earlier = setting_aside(start, earlier, left.slot)
    earlier = setting_aside(state, earlier, head.next_slot).replace(can_undo=True)
    note = f"From step {state.step} to {earlier.step}"
    if skip_batches:
        note += f", skipping {skip_batches} batches"
    if undone:
        notes.insert(0, f"This undid a later --amend: {'; '.join(undone)}.")
    return _Move(earlier, note, notes)


def _undoing(store: Store, head: Head, state: RunState) -> _Move | None:
    from ..runtime.session.rollback import returned_to, setting_aside

    if not state.can_undo:
        return None
    later = returned_to(store, state, state.left_histories[-1]).replace(can_undo=False)
    if later.latest:
        check_intact(store, later.latest)
    if any(kept.id not in {other.id for other in later.checkpoints} for kept in state.checkpoints):
        later = setting_aside(state, later, head.next_slot)  # The run has trained on since the rollback.
    return _Move(later, f"The rollback is undone, from step {state.step} to {later.step}", [])
