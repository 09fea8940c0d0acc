"""Takes a run back to an earlier checkpoint on request, or forward again to the history that a rollback left.

The new state is worked out, and its checkpoint is checked, before the run is claimed. One ledger entry then makes the
move, so a kill leaves the run either before it or after it. session/rollback.py works out the states, for this and for
the rollbacks that a session makes by itself.
"""

import logging
from contextlib import ExitStack
from typing import NamedTuple

from ..core.errors import FencedError
from ..monitoring.status import Status, released_status, status_of
from ..storage.run.checkpoints import Reference, check_intact
from ..storage.run.ledger import Head, open_run
from ..storage.run.state import RunState
from ..storage.stages import require_nothing_built_on
from ..storage.store import Store
from .session.claim import holding, require_free
from .session.rollback import returned_to, rolled_back, setting_aside

log = logging.getLogger(__name__)


class _Move(NamedTuple):
    state: RunState
    note: str
    """This goes in the ledger."""
    warnings: list[str]


def roll_back(store: Store, reference: Reference, *, skip_batches: int, take_over: bool, undo: bool) -> Status:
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

        if move:
            require_nothing_built_on(store, state, "rolled back")

        # With no move to make, the claim still pauses the run, or ends the claim of a process that was killed.
        claimed = state
        if move or not undo:
            claimed = state.replace(phase="paused", error=None)
        with ExitStack() as stack:
            try:
                claim = stack.enter_context(holding(store, head, state.config, claimed))
            except FencedError:
                continue  # Only a lost claim is tried again. After the entry, that would skip the batches twice.
            if move:
                phase = "complete" if undo and move.state.finished else "paused"
                moved = move.state.replace(claim=claim.writer.state.claim, phase=phase, error=None)
                claim.writer.append("rollback", moved, move.note)
        if move:
            for warning in move.warnings:
                log.warning("%s", warning)
        return released_status(store.url, claim.writer.state)


def _going_back(store: Store, head: Head, state: RunState, reference: Reference, skip_batches: int) -> _Move | None:
    """Returns None if the run is there already. The claim, in the next slot, will hold the state that is left."""
    start = state.replace(returned_to_slot=None)
    left = reference.history_in(state)  # The step may be in a history that an earlier rollback set aside.
    if left:
        start = returned_to(store, state, left)
    is_the_start = reference.which == "0" and start.plan and not start.starts_midway
    if is_the_start and all(kept.step for kept in start.checkpoints):
        target = None  # Step 0 is not kept, so the run starts again from its first weights.
    elif left:
        target = next(kept for kept in start.checkpoints if str(kept.step) == reference.which)
    else:
        target = reference.choose(store, head)
    earlier, undone, notes = rolled_back(store, start, target, skip_batches)
    if (earlier.checkpoints, earlier.config, earlier.plan) == (state.checkpoints, state.config, state.plan):
        return None

    if left:
        earlier = setting_aside(start, earlier, left.slot)
    earlier = setting_aside(state, earlier, head.next_slot).replace(can_undo=True, recovery_phase=None)
    note = f"From step {state.step} to {earlier.step}"
    if skip_batches:
        note += f", skipping {skip_batches} batches"
    if undone:
        notes.insert(0, f"This undid a later --amend: {'; '.join(undone)}.")
    return _Move(earlier, note, notes)


def _undoing(store: Store, head: Head, state: RunState) -> _Move | None:
    """Returns None if there is no rollback to undo."""
    if not state.can_undo:
        return None
    later = returned_to(store, state, state.left_histories[-1]).replace(can_undo=False)
    if later.latest:
        check_intact(store, later.latest)
    later_ids = {kept.id for kept in later.checkpoints}
    if any(kept.id not in later_ids for kept in state.checkpoints):
        later = setting_aside(state, later, head.next_slot)  # The run has trained on since the rollback.
    return _Move(later, f"The rollback is undone, from step {state.step} to {later.step}", [])
