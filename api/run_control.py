"""Looks after runs from any machine, through the store alone."""

import os
import time
from contextlib import suppress

from ..core.errors import BadInputError, FencedError
from ..monitoring.status import State, Status, status_of, statuses_under
from ..runtime.setup.target import run_of
from ..storage.run import control
from ..storage.run.ledger import open_run, sweep_definitions
from ..storage.run.state import TimeSpent
from ..storage.store import Store, open_store, urls
from .training import Path

_POLL_SECONDS = 1.0


def list_runs(prefix: Path = ".") -> list[Status]:
    """Gives the status of each run under a folder or prefix, at any depth, in the order of their URLs."""
    root = open_store(os.fspath(prefix))
    if urls.is_local(root.url) and not os.path.isdir(root.url):
        raise BadInputError(
            f"{root.url} is not a folder.", "Give the folder or the bucket's prefix that holds the runs."
        )
    root.names()  # Without this, a bucket that refuses us would look empty.
    return sorted(statuses_under(root), key=lambda status: status.run)


def pause(run: Path, *, wait: bool = False) -> Status:
    """Asks the run's holder to commit and pause, or pauses a run that nobody holds.

    A run that is complete, or has failed for good, stays as it is. For a sweep, the status adds up the arms' steps,
    tokens and seconds.
    """
    store = run_of(os.fspath(run))
    if sweep_definitions(store):
        return _pause_sweep(store, wait=wait)
    return _pause_run(store, wait=wait)


def _pause_run(store: Store, *, wait: bool) -> Status:
    from ..runtime.session.claim import holding

    asked = None
    while True:
        head, state = open_run(store)
        if state.claim and control.is_alive(store, head, state.claim):
            if asked != state.claim.token:  # The holder may have changed since, so the ledger is read again.
                control.ask_to_pause(store, asked := state.claim.token)
            elif wait:
                time.sleep(_POLL_SECONDS)
            else:
                return status_of(store, head, state)
        elif state.finished or (state.is_left_alone and not state.claim):
            return status_of(store, head, state)
        else:
            with suppress(FencedError), holding(store, head, state.config, state.replace(phase="paused", error=None)):
                pass


def _pause_sweep(store: Store, *, wait: bool) -> Status:
    from ..runtime.sweeps.arm_status import read_standings
    from ..runtime.sweeps.definition import open_sweep
    from ..runtime.sweeps.pausing import begin_pause

    sweep = open_sweep(store.url)
    has_work_left = begin_pause(sweep)
    if has_work_left:
        standings = read_standings(sweep, decide=False)
        arms = [open_store(it.store.url) for it in standings if it.state and not it.is_done]
        # Every holder is asked before any is waited for.
        asked = [arm for arm in arms if _pause_run(arm, wait=False).pause_asked]
        if wait:
            for arm in asked:
                _pause_run(arm, wait=True)
    statuses = [
        status_of(it.store, it.head, it.head.state) for it in read_standings(sweep, decide=False) if it.head.state
    ]
    return _added_up(store.url, statuses, "paused" if has_work_left else "complete")


def _added_up(url: str, arms: list[Status], state: State) -> Status:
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
