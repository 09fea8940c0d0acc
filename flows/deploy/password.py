"""The password of the Prefect servers that Milepost starts.

A worker runs whatever a deployment names, so whoever can write to the database can run code as its owner. Any local
user, and any web page, can reach a port on loopback. So each server on that database asks for a password, also the
temporary one of a command. It is kept beside the database, where Milepost's own commands find it.
"""

import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prefect.settings import PREFECT_API_AUTH_STRING, get_current_settings, temporary_settings

from .client import PrefectUnavailableError

_OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def password_file() -> Path:
    return get_current_settings().home / "milepost-password"


def chosen_password() -> str | None:
    """Returns the password that the user has set in Prefect's own settings. It takes the place of the file."""
    chosen = get_current_settings().server.api.auth_string
    return chosen.get_secret_value() if chosen else None


def server_password() -> str:
    """Creates the password on first use. It has the form user:password, as Prefect's login expects."""
    if chosen := chosen_password():
        return chosen
    path = password_file()
    try:
        path.parent.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, _OWNER_ONLY), "r+") as file:
            with suppress(OSError):  # Some network mounts have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if stat.S_IMODE(path.stat().st_mode) != _OWNER_ONLY:  # A copy or a restore can widen it.
                path.chmod(_OWNER_ONLY)
            password = file.read().strip()
            if not password:
                password = f"milepost:{secrets.token_urlsafe(24)}"
                file.write(f"{password}\n")
            return password
    except OSError as error:
        raise PrefectUnavailableError(
            f"The password of Prefect's server cannot be kept in {path}: {error.strerror}.",
            "Set PREFECT_HOME to a folder of your own on a local disk, or PREFECT_API_URL to a running server.",
        ) from None


@contextmanager
def logged_in() -> Iterator[None]:
    """Makes clients send our password, if the configured server is on this machine and they have no credentials."""
    api = get_current_settings().api
    is_local = api.url and httpx.URL(api.url).host in _LOOPBACK
    has_credentials = api.auth_string or api.key
    if is_local and not has_credentials and (chosen_password() or password_file().exists()):
        with temporary_settings({PREFECT_API_AUTH_STRING: server_password()}):
            yield
    else:
        yield
