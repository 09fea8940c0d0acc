"""Looks after runs from any machine, through the store alone."""

import os
import time
from contextlib import suppress

from ..core.errors import BadInputError, FencedError
from ..storage.run import control, liveness
from ..storage.run.discovery import statuses_under
from ..storage.run.ledger import open_run
from ..storage.run.status import Status, status_of
from ..storage.store import open_store, urls
from ..tasks.setup.target import run_of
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

    A run that is complete, or has failed for good, stays as it is.
    """
    from ..tasks.session.claim import holding

    store, asked = run_of(os.fspath(run)), None
    while True:
        head, state = open_run(store)
        if state.claim and liveness.is_alive(store, head, state.claim):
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
