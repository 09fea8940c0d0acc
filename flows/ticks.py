"""What makes a flow run a good tick of a schedule: it leaves at once if it is not needed, and ends the schedule."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..core.errors import BusyError, MilepostError, StoreError
from ..storage.run.ledger import Head, open_run, read_entry
from ..storage.run.status import released_status
from ..storage.store import Store
from ..tasks.control.claim import require_free
from ..tasks.control.job import NotResumableError
from ..tasks.control.request import Outcome, Request
from ..tasks.control.stop import Stop
from ..tasks.control.target import run_of
from .deploy import schedules
from .deploy.client import PrefectUnavailableError, brief_client
from .harness import EarlyEnd, require_absolute
from .recording import current_flow_run, name_after

log = logging.getLogger(__name__)


@contextmanager
def tick(request: Request) -> Iterator[None]:
    store = None
    try:
        require_absolute(request.target)
        store = run_of(request.target)
        with suppress(PrefectUnavailableError), brief_client() as client:
            name_after(client, store.url)
            if deployment_id := current_flow_run().deployment_id:
                schedules.drop_missed_ticks(client, deployment_id)
        _leave_if_not_needed(store, request)
        yield
        if open_run(store)[1].finished:
            _switch_off(store, "the run is complete")
    except NotResumableError as error:  # it was paused while this tick waited for its turn
        raise EarlyEnd("RunPaused", error.cause) from None
    except BusyError as error:
        raise EarlyEnd("RunBusy", error.cause) from None
    except MilepostError as error:
        if not isinstance(error, StoreError):
            _switch_off(store, "another try would fail alike")
        raise


def _leave_if_not_needed(store: Store, request: Request) -> None:
    head, state = open_run(store)
    if state.claim:
        with (stop := Stop(request)).listening():
            require_free(store, head, stop.keep_going)
    elif state.finished:
        _switch_off(store, "the run is complete")
        outcome = Outcome(reason="complete", status=released_status(store.url, state))
        raise EarlyEnd("Completed", f"{store.url} is complete.", outcome)
    elif state.phase == "paused":
        raise EarlyEnd("RunPaused", f"{store.url} is paused. Only an explicit start resumes it.")
    elif state.phase == "failed" and not state.error_may_pass:
        _switch_off(store, "the run has failed")
        raise EarlyEnd("RunFailed", f"{store.url} has failed: {state.error}")
    elif _had_a_turn(store, head):
        raise EarlyEnd(schedules.MISSED, f"{store.url} has had a turn since this tick was due.")


def _had_a_turn(store: Store, head: Head) -> bool:
    """Since this tick was due. Clocks that differ can cost or add one tick here, and nothing else."""
    flow_run = current_flow_run()
    if not schedules.schedule_of(flow_run) or not flow_run.expected_start_time:
        return False
    for read in filter(None, (read_entry(store, slot) for slot in reversed(range(head.next_slot)))):
        if read.entry.time <= flow_run.expected_start_time.timestamp():
            break
        if read.entry.kind == "claim":
            return True
    return False


def _switch_off(store: Store | None, reason: str) -> None:
    flow_run = current_flow_run()
    if not flow_run.deployment_id:
        return
    own = schedules.schedule_of(flow_run)
    # After an outage, the next tick comes to the same conclusion.
    with suppress(PrefectUnavailableError), brief_client() as client:
        if schedules.switch_off(client, flow_run.deployment_id, store.url if store else None, own):
            log.info("The schedule is switched off, since %s.", reason)
