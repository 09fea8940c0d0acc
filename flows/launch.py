"""Runs a job's flow in this process."""

import inspect
import logging
from contextlib import ExitStack
from typing import Any

from prefect.exceptions import CancelledRun, TerminationSignal
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

from ..core.errors import MilepostError
from ..tasks.session.session import Job
from .deploy.client import API_ERRORS, PrefectUnavailableError, brief_client, unavailable
from .deploy.temporary import prefect_server
from .pipeline import prepare, pretrain

log = logging.getLogger(__name__)

_IMPATIENT: dict[Any, int] = {PREFECT_CLIENT_MAX_RETRIES: 1, PREFECT_API_REQUEST_TIMEOUT: 20}


def launch(job: Job) -> None:
    flow = prepare if job.request.purpose == "prepare" else pretrain
    parameters = job.request.model_dump(include=set(inspect.signature(flow.fn).parameters))
    with ExitStack() as stack:
        if not _configured_server_answers():
            stack.enter_context(temporary_settings({PREFECT_API_URL: None}))
        else:
            # The command cannot exit until Prefect has given up on recording its end.
            stack.enter_context(temporary_settings(set_defaults=_IMPATIENT))
        stack.enter_context(prefect_server(job.raise_if_stopped))
        try:
            flow(**parameters)
        except CancelledRun:
            pass  # the job's outcome says that it is paused
        except TerminationSignal:
            # Prefect's handler is in place just before and after the flow's body. It passes the signal on to ours.
            job.raise_if_stopped()
            raise
        except API_ERRORS as error:
            if not job.outcome or not job.outcome.status:
                raise unavailable(error) from None
            if failure := job.outcome.status.error:
                raise MilepostError(failure, unavailable(error).cause) from None
            log.warning("%s It has not recorded the end of this flow run.", unavailable(error).cause)


def _configured_server_answers() -> bool:
    """A machine that restarts during an outage must still train."""
    try:
        if get_current_settings().api.url:
            with brief_client(retries=0) as client:
                client.hello().raise_for_status()
    except PrefectUnavailableError as error:
        log.warning("%s Training goes on, with its history in this machine's own Prefect database.", error.cause)
        return False
    return True
