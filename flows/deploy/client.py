"""Talks to Prefect without ever waiting long for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import SettingsContext, get_settings_context
from prefect.exceptions import PrefectException
from prefect.settings import get_current_settings

from ...core.errors import MilepostError

API_ERRORS = (httpx.HTTPError, PrefectException)


class PrefectUnavailableError(MilepostError):
    """The server did not answer, or refused."""


def _retrying(retries: int) -> SettingsContext:
    """`temporary_settings` validates every setting, which takes a tenth of a second in each round of polling."""
    context = get_settings_context()
    client = context.settings.client.model_copy(update={"max_retries": retries})
    return SettingsContext(profile=context.profile, settings=context.settings.model_copy(update={"client": client}))


@contextmanager
def brief_client(seconds: float = 10, retries: int = 2) -> Iterator[SyncPrefectClient]:
    """Prefect's own client retries for minutes. A few retries get past a server whose SQLite is locked."""
    try:
        with _retrying(retries), get_client({"timeout": seconds}, sync_client=True) as client:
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
