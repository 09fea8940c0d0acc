"""A Prefect client that never waits long.

Prefect's own client retries for minutes, and training must not wait that long for a record of its history. This one
gives up after seconds, and raises `PrefectUnavailableError`, which a caller can ignore or show.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import SettingsContext, get_settings_context
from prefect.exceptions import PrefectException
from prefect.settings import get_current_settings

from ...core.errors import BAD_INPUT, MAY_PASS, MilepostError

API_ERRORS = (httpx.HTTPError, PrefectException)


class PrefectUnavailableError(MilepostError):
    """The server did not start, did not answer, or refused."""

    exit_code = MAY_PASS


class PrefectLoginError(PrefectUnavailableError):
    """The server does not accept our credentials."""

    exit_code = BAD_INPUT


def _settings_with_retries(retries: int) -> SettingsContext:
    """Copies the settings, since `temporary_settings` validates all of them, at a tenth of a second for each poll."""
    context = get_settings_context()
    client = context.settings.client.model_copy(update={"max_retries": retries})
    return SettingsContext(profile=context.profile, settings=context.settings.model_copy(update={"client": client}))


@contextmanager
def brief_client(seconds: float = 10, retries: int = 2) -> Iterator[SyncPrefectClient]:
    """`seconds` is the timeout of each request. A few retries get past a server whose SQLite is locked."""
    try:
        with _settings_with_retries(retries), get_client({"timeout": seconds}, sync_client=True) as client:
            yield client
    except API_ERRORS as error:
        raise unavailable(error) from None


def unavailable(error: Exception) -> PrefectUnavailableError:
    """The error's own text is left out, since it can quote an address with a password in it."""
    server = f"The Prefect server at {shown(get_current_settings().api.url or '')}"
    remedy = "Check PREFECT_API_URL, or start a server with `milepost serve`."
    if not isinstance(error, httpx.HTTPStatusError):
        return PrefectUnavailableError(f"{server} does not answer ({type(error).__name__}).", remedy)
    cause = f"{server} answered {error.response.status_code} {error.response.reason_phrase}."
    if error.response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        return PrefectLoginError(cause, "Set PREFECT_API_AUTH_STRING to its password, or PREFECT_API_KEY to your key.")
    return PrefectUnavailableError(cause, remedy)


def shown(url: str) -> str:
    """Returns the URL without its password and query, for a message."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None))
