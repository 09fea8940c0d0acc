"""Pause and Resume in Prefect's UI.

Pause sets the flow run's state to Suspended. Prefect then ends the flow before its next task, which for a chunk is
the upload. So the tasks are kept from seeing the request. The session stops as it does for Cancel, and the flow ends
once that has committed. Resume schedules the same flow run again, and a worker runs it from the top.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect import State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.events.related import tags_as_related_resources
from prefect.states import Running

from ..runtime.session.stop import Stop
from .server import PrefectUnavailableError, short_timeout_client

RESUMING = "Resuming"
"""The name of the state that Resume sets."""


class Suspension:
    """A person's request to pause the current flow run."""

    def __init__(self, stop: Stop) -> None:
        context = FlowRunContext.get()
        assert context
        assert context.flow_run
        self._stop = stop
        self._context = context
        self._flow_run = context.flow_run
        self._request = context.flow_run_suspension_request
        self._cannot_resume = False

    @contextmanager
    def hidden_from_tasks(self) -> Iterator[None]:
        """Gives the tasks a suspension request of their own, which nobody ever makes."""
        blank_request = type(self._request)()
        with self._context.model_copy(update={"flow_run_suspension_request": blank_request}):
            yield

    def hear(self, polled: State[Any] | None) -> None:
        """Stops the session if `polled`, the flow run's state on the server, or an earlier one was a pause."""
        # Prefect's own listener also knows of a pause that was resumed, or timed out, between two polls.
        state = self._request.get_state() or polled
        if not state or not state.is_paused():
            return
        if self._flow_run.deployment_id and state.state_details.pause_reschedule:
            self._request.mark_requested(state)
            self._stop.suspend()
        else:  # No worker could take this flow run up again, so it ends as after `milepost pause`.
            self._cannot_resume = True
            self._stop.pause()

    def end_flow_if_asked(self) -> None:
        """Leaves the flow run Suspended, if Resume can take it up from there."""
        self._request.raise_if_requested()
        if self._cannot_resume:  # The server would refuse any end from Suspended.
            with suppress(PrefectUnavailableError), short_timeout_client() as client:
                client.set_flow_run_state(self._flow_run.id, Running(), force=True)


def raise_if_suspended() -> None:
    """Ends a flow that has nothing to commit, if it was paused."""
    if context := FlowRunContext.get():
        context.flow_run_suspension_request.raise_if_requested()


def announce_suspended_end() -> None:
    """Heartbeats go on after Pause, until the flow ends. If one were its last event, it would be marked Crashed."""
    context = FlowRunContext.get()
    if context and context.flow_run and context.flow_run_suspension_request.is_requested():
        emit_event(
            "prefect.flow-run.released",
            resource={"prefect.resource.id": f"prefect.flow-run.{context.flow_run.id}"},
            related=tags_as_related_resources(context.flow_run.tags),
        )


def is_resumed() -> bool:
    """Says whether a person has pressed Resume on the current flow run."""
    context = FlowRunContext.get()
    if context and context.flow_run and context.flow_run.deployment_id:
        with suppress(PrefectUnavailableError), short_timeout_client() as client:
            return any(state.name == RESUMING for state in client.read_flow_run_states(context.flow_run.id))
    return False
