"""Pauses a run or a sweep from any machine, through the store alone.

Only a run's holder may write to its ledger. So a live holder is asked to pause, with a file that its heartbeat looks
for, and a run that nobody holds is claimed and paused here. The holder can change at any moment, so the ledger is read
again after each of these.
"""

import time
from contextlib import suppress

from ..core.errors import FencedError
from ..monitoring.status import State, Status, status_of
from ..storage.run import control
from ..storage.run.ledger import open_run
from ..storage.run.state import TimeSpent
from ..storage.store import Store, open_store
from .session.claim import holding
from .sweeps.arm_status import read_arm_statuses
from .sweeps.definition import open_sweep
from .sweeps.pausing import begin_pause

# How often the ledger is read while a holder commits its last step.
_POLL_SECONDS = 1.0


def pause_run(store: Store, *, wait: bool) -> Status:
    asked_token = None
    while True:
        head, state = open_run(store)
        if state.claim and control.is_alive(store, head, state.claim):
            if asked_token != state.claim.token:
                asked_token = state.claim.token
                control.ask_to_pause(store, asked_token)
            elif wait:
                time.sleep(_POLL_SECONDS)
            else:
                return status_of(store, head, state)
        elif state.finished or (state.is_left_alone and not state.claim):
            return status_of(store, head, state)
        else:
            with suppress(FencedError), holding(store, head, state.config, state.replace(phase="paused", error=None)):
                pass  # The claim and its release are all that is to be written.


def pause_sweep(store: Store, *, wait: bool) -> Status:
    sweep = open_sweep(store.url)
    has_work_left = begin_pause(sweep)
    if has_work_left:
        arm_statuses = read_arm_statuses(sweep, decide=False)
        arms = [open_store(it.store.url) for it in arm_statuses if it.state and not it.is_done]
        # Every holder is asked before any is waited for.
        asked = [arm for arm in arms if pause_run(arm, wait=False).pause_asked]
        if wait:
            for arm in asked:
                pause_run(arm, wait=True)
    statuses = [
        status_of(it.store, it.head, it.head.state) for it in read_arm_statuses(sweep, decide=False) if it.head.state
    ]
    return _added_up(store.url, statuses, "paused" if has_work_left else "complete")


def _added_up(url: str, arms: list[Status], state: State) -> Status:
    """Returns one status for a whole sweep. It is in `state`, unless an arm has yet to pause."""
    holders = [arm.holder for arm in arms if arm.pause_asked and arm.holder]
    seconds = TimeSpent()
    for arm in arms:
        seconds = seconds.plus(**dict(arm.seconds))
    return Status(
        run=url,
        state="running" if holders else state,
        step=sum(arm.step for arm in arms),
        live_step=None,
        total_steps=None,
        tokens=sum(arm.tokens for arm in arms),
        checkpoints=(),
        weights_sha256=None,
        validation_loss=None,
        dataset=None,
        lineage=(),
        holder=", ".join(holders) or None,
        machine=None,
        error=None,
        seconds=seconds,
        pause_asked=bool(holders),
    )
