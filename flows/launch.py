"""Runs a session's flow in this process."""

import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import httpx
from prefect.exceptions import CancelledRun, Pause, TerminationSignal
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random

from ..tasks.session.session import Session
from .deploy.client import API_ERRORS, PrefectUnavailableError, brief_client, unavailable
from .deploy.password import logged_in
from .deploy.temporary import prefect_server
from .harness import run_flow, run_stages
from .pipeline import prepare, prepare_data, pretrain, train

log = logging.getLogger(__name__)

_STARTS = 5
_IMPATIENT: dict[Any, int] = {PREFECT_CLIENT_MAX_RETRIES: 1, PREFECT_API_REQUEST_TIMEOUT: 20}


def launch(session: Session) -> None:
    """A command claims its run before Prefect is up, so its flow has the deployed one's name, and that session."""
    deployed, stages = (prepare, prepare_data) if session.request.purpose == "prepare" else (pretrain, train)
    parameters = session.request.model_dump(include=set(inspect.signature(deployed.fn).parameters))
    failures: list[Exception] = []

    @run_flow(deployed.name)
    @functools.wraps(deployed.fn)
    def flow(*_: object, **__: object) -> object:
        begun.set()
        try:
            return run_stages(session, stages)
        except Exception as error:
            failures.append(error)
            raise

    # A server on SQLite refuses one of two flow runs that are created at the same moment.
    begun, refused = threading.Event(), retry_if_exception(lambda error: _is_busy(error) and not begun.is_set())
    start = Retrying(retry=refused, stop=stop_after_attempt(_STARTS), wait=wait_random(0, 1), reraise=True)

    with ExitStack() as stack:
        if not _configured_server_answers():
            stack.enter_context(temporary_settings({PREFECT_API_URL: None}))
        else:
            # The command cannot exit until Prefect has given up on recording its end.
            stack.enter_context(temporary_settings(set_defaults=_IMPATIENT))
        stack.enter_context(prefect_server(session.raise_if_stopped))
        try:
            start(flow, **parameters)
        except (CancelledRun, Pause):
            pass  # The session's outcome says how it has ended.
        except TerminationSignal:
            # Prefect's handler is in place just before and after the flow's body. It passes the signal on to ours.
            session.raise_if_stopped()
            raise
        except API_ERRORS as error:
            if not session.outcome or not session.outcome.status:
                raise unavailable(error) from None
            log.warning("%s It has not recorded the end of this flow run.", unavailable(error).cause)
            if failures:  # The run's own failure decides the exit code.
                raise failures[0] from None


@contextmanager
def one_server(raise_if_stopped: Callable[[], None]) -> Iterator[None]:
    """Lets the flows that are launched inside share a temporary server, which takes seconds to start."""
    with prefect_server(raise_if_stopped):
        yield


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.SERVICE_UNAVAILABLE


def _configured_server_answers() -> bool:
    """A machine that restarts during an outage must still train."""
    try:
        if get_current_settings().api.url:
            with logged_in(), brief_client(retries=0) as client:
                client.hello().raise_for_status()
    except PrefectUnavailableError as error:
        log.warning("%s Training goes on, with its history in this machine's own Prefect database.", error.cause)
        return False
    return True
