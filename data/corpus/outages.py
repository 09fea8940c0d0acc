"""Retries the requests to a corpus's server that fail for a transient reason, such as a restart or a rate limit.

Every fsspec back end has a client of its own, and wraps that client's errors in its own way. Over HTTP any failure
becomes a FileNotFoundError, for instance. So the whole chain of causes is searched for a status or a lost connection.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from ...core.errors import MilepostError
from ...storage.store.store import FIRST_CONTACT_SECONDS

log = logging.getLogger(__name__)

RETRY_SECONDS = 120.0
"""This outlasts a restart or a limit on requests per minute. A longer outage is left to whatever starts the command."""

_BACKOFF = wait_exponential(multiplier=0.1, max=10)
_BUSY_STATUSES = (408, 425, 429)  # Request Timeout, Too Early, Too Many Requests
_PERMANENT_SERVER_STATUSES = (501, 505)  # Not Implemented, HTTP Version Not Supported
_LOGGED_WAIT_SECONDS = 1
"""A shorter wait is too brief for anyone to wonder about."""
# The clients are extras, so their errors are known by name.
_LOST_CONNECTION = re.compile(
    "Connect|Timeout|Disconnect|ClientOSError|ClientPayloadError|Incomplete(Read|Body)|ResponseStreamingError"
    "|NetworkError|RemoteProtocolError|ChunkedEncodingError|ProxyError|Service(Request|Response)Error"
)

T = TypeVar("T")

_servers_that_answered: set[str] = set()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each one that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status of the reply that led to the error, if there was a reply."""
    for cause in _causes(error):
        if type(cause).__module__ == "aiohttp.http_exceptions":
            continue  # Its parser gives the code 400 to a reply that was cut short.
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            candidates = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            candidates = [getattr(response, "status_code", None)]
        candidates.append(getattr(cause, "status", None) or getattr(cause, "code", None))
        for status in candidates:
            if isinstance(status, int) and status >= 400:
                return int(status)
    return None


def is_transient(error: BaseException) -> bool:
    if isinstance(error, MilepostError):
        return False
    if status := status_of(error):
        return status in _BUSY_STATUSES or (status >= 500 and status not in _PERMANENT_SERVER_STATUSES)
    names = (kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    return any(_LOST_CONNECTION.search(name) for name in names)


def seconds_to_wait(error: BaseException) -> float:
    """Returns what the reply's Retry-After asks for, which is a number of seconds or a date."""
    for cause in _causes(error):
        retry_after = _headers_of(cause).get("retry-after", "").strip()
        if not retry_after:
            continue
        try:
            if retry_after.isdecimal():
                return float(retry_after)
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return 0.0
    return 0.0


def _headers_of(error: BaseException) -> dict[str, str]:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None) or getattr(error, "headers", None)
    return {name.lower(): value for name, value in (headers or {}).items()}


def retried(url: str, request: Callable[[], T]) -> T:
    """Repeats the request while its failure is transient. In the end it raises the client's last error."""
    outermost_url = url.rpartition("::")[2]  # In zip://a.txt::s3://bucket/b.zip, the last one has the server.
    server = "/".join(outermost_url.split("/")[:3])

    def error_of(state: RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error
        return error

    def wait(state: RetryCallState) -> float:
        return max(_BACKOFF(state), seconds_to_wait(error_of(state)))

    def gives_up(state: RetryCallState) -> bool:
        # A server that has never answered is more likely mistyped than down.
        has_answered = server in _servers_that_answered or status_of(error_of(state))
        limit = RETRY_SECONDS if has_answered else min(FIRST_CONTACT_SECONDS, RETRY_SECONDS)
        return (state.seconds_since_start or 0) + state.upcoming_sleep > limit

    def announce(state: RetryCallState) -> None:
        if state.upcoming_sleep >= _LOGGED_WAIT_SECONDS:
            # The client's own words may quote a secret, so only the status is shown.
            status = status_of(error_of(state))
            problem = f"answers with status {status}" if status else "does not answer"
            log.warning("The server of %s %s. Trying again in %.0f s.", url, problem, state.upcoming_sleep)

    retrying = Retrying(
        retry=retry_if_exception(is_transient), wait=wait, stop=gives_up, before_sleep=announce, reraise=True
    )
    result = retrying(request)
    _servers_that_answered.add(server)
    return result
