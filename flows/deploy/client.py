"""Talks to Prefect without ever waiting long for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import PrefectException
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from ...core.errors import MilepostError

API_ERRORS = (httpx.HTTPError, PrefectException)
_RETRIES = 2


class PrefectUnavailableError(MilepostError):
    """The server did not answer, or refused."""


def few_retries(retries: int = _RETRIES) -> AbstractContextManager[object]:
    """Changing a setting validates them all, which takes a tenth of a second. So a loop enters this once, outside."""
    if get_current_settings().client.max_retries == retries:
        return nullcontext()
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: retries})


@contextmanager
def brief_client(seconds: float = 10, retries: int = _RETRIES) -> Iterator[SyncPrefectClient]:
    """Prefect's own client retries for minutes. A few retries get past a server whose SQLite is locked."""
    try:
        with few_retries(retries), get_client({"timeout": seconds}, sync_client=True) as client:
            yield client
    except API_ERRORS as error:
        raise unavailable(error) from None


def unavailable(error: Exception) -> PrefectUnavailableError:
    """The error's own text is left out, since it can quote an address with a password in it."""
    problem = f"does not answer ({type(error).__name__})"
    if isinstance(error, httpx.HTTPStatusError):
        problem = f"answered {error.response.status_code} {error.response.reason_phrase}"
    return PrefectUnavailableError(
        f"The Prefect server at {shown(get_current_settings().api.url or '')} {problem}.",
        "Check PREFECT_API_URL and its credentials, or start a server with `milepost serve`.",
    )


def shown(url: str) -> str:
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None))
