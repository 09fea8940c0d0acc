"""Gives a run a first checkpoint that it did not train, for import and branch."""

from collections.abc import Callable

from ...core.records import Machine
from ...storage.run.checkpoints import Saved
from ...storage.run.ledger import read_head, require_unused
from ...storage.run.state import RunState
from ...storage.run.status import Status, released_status
from ...storage.store import Store
from ..setup.checks import require_no_checkpoint
from .claim import Heartbeat, claim, clean_up, require_free
from .describing import describe


def seed(store: Store, state: RunState, step: int, machine: Machine, upload: Callable[[str], Saved]) -> Status:
    """Until the commit, the ledger holds only the origin, and on that the run refuses to train from step 0."""
    head = read_head(store)
    require_no_checkpoint(head.state) if head.state else require_unused(store)
    require_free(store, head, raise_if_stopped=lambda: None)
    writer = claim(store, head, state.config, state.replace(plan=None))
    store.patience = state.config.chunk.outage_minutes * 60
    heartbeat = Heartbeat(writer, lambda: (step, 0.0))
    try:
        saved = upload(checkpoint_id := writer.new_checkpoint_id())
        state = state.replace(claim=writer.state.claim, machine=machine)
        writer.commit(describe(store, state, checkpoint_id, step, saved, machine, rows=()), state)
    finally:
        heartbeat.end()
        if writer.can_write:
            writer.append("release", writer.state.replace(claim=None), "stopped")
            clean_up(writer)
    return released_status(store.url, writer.state)
