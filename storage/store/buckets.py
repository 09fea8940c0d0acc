"""The base class of the S3, Google Cloud Storage and Azure back ends.

It caches the provider's client and turns the client's errors into those of backend.py. The clients' own retries are
switched off, because `Store` must know when a request was sent twice: a repeated create-if-absent can lose to its own
first attempt.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, ClassVar

from ...core.errors import BadInputError, MilepostError, StoreError
from ...core.redaction import redact_text
from .backend import TransientError

# A server that is up accepts a connection at once, but may go quiet for a while during a large transfer.
CONNECT_SECONDS = 5
READ_SECONDS = 60
# The size of the connection pool. It leaves room for all the transfers that a process runs at once.
CONNECTIONS = 32

# Request timeout, a conflict with a concurrent write, and throttling. A 404 is in the list because the back ends have
# already picked out the ones that mean "no such file". Any other, such as a proxy's, says nothing about the file.
_TRANSIENT_STATUSES = (404, 408, 409, 429)

_clients: dict[object, Any] = {}
"""Making a client takes a quarter of a second, so they are shared. A fork or a change of settings gets a new one."""


def split_bucket_url(url: str) -> tuple[str, str]:
    """Returns the bucket and the key of `scheme://bucket/key`."""
    location = url.partition("://")[2]
    bucket, _, key = location.partition("/")
    return bucket, key


class Bucket(ABC):
    """A store under a prefix of a bucket."""

    variable_prefixes: ClassVar[tuple[str, ...]]
    """The environment variables that configure the client start with one of these."""
    endpoint_variable: ClassVar[str]
    """The environment variable that names the server."""
    credentials_remedy: ClassVar[str]
    """What to tell the user when the server refuses access."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, prefix = split_bucket_url(url)
        self._prefix = f"{prefix}/" if prefix else ""
        self._environment = frozenset(
            (name, value) for name, value in os.environ.items() if name.startswith(self.variable_prefixes)
        )
        self._accepted_client = None
        """The latest client whose credentials the server has accepted."""

    @abstractmethod
    def _connect(self) -> Any:
        """Makes a client from the environment."""

    @abstractmethod
    def _translate(self, error: Exception, path: str) -> Exception:
        """Turns any error of the client into one that `Store` understands."""

    def copy(self, url: str, path: str) -> bool:
        return False

    def discard_partial_writes(self) -> None:
        return  # The server drops an upload that was cut short.

    def free_bytes(self) -> None:
        return None

    def _folder_key(self, folder: str) -> str:
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _files_below(self, folder: str, sizes: dict[str, int]) -> dict[str, int]:
        """Makes keys relative to `folder`. Keys that end in a slash are dropped: web consoles mark folders so."""
        prefix = self._folder_key(folder)
        return {key.removeprefix(prefix): size for key, size in sizes.items() if not key.endswith("/")}

    @contextmanager
    def _client(self, path: str) -> Iterator[Any]:
        """Yields the client for a request about `path`, and translates the errors that are raised in the block."""
        cache_key = (type(self), os.getpid(), self._environment)
        client = None
        try:
            client = _clients.get(cache_key)
            if not client:
                client = _clients.setdefault(cache_key, self._connect())  # Another thread may have been quicker.
            yield client
            self._accepted_client = client
        except Exception as error:
            translated = self._translate(error, path)
            if isinstance(translated, MilepostError) or re.search("ExpiredToken|no credentials", str(translated)):
                _clients.pop(cache_key, None)  # The next client reads the credentials again.
            if isinstance(translated, BadInputError) and client and client is self._accepted_client:
                # These credentials worked before. They may have been rotated since, so a new client gets a try.
                translated = self._transient_error(translated.cause)
            raise translated from None  # The client's own error may quote a signed URL.

    def _error_for_status(self, status: int, code: str, path: str) -> Exception:
        """Translates the HTTP statuses that mean the same at every provider."""
        if status == HTTPStatus.PRECONDITION_FAILED:
            return FileExistsError(path)
        if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return EOFError(path)
        if status == HTTPStatus.NOT_IMPLEMENTED:
            return NotImplementedError(code)
        if status == HTTPStatus.INSUFFICIENT_STORAGE:
            return StoreError(f"{self._url} is full ({code}).", "Free some space or raise the quota.")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_STATUSES:
            return self._transient_error(f"{status} {code}")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return BadInputError(f"{self._url} refused access ({code}).", self.credentials_remedy)
        return StoreError(f"{self._url} refused a request for {path!r} ({status} {code}).", self.credentials_remedy)

    def _transient_error(self, cause: str) -> TransientError:
        error = TransientError(redact_text(cause))  # Each retry logs it.
        error.what_to_check = f"the network and {self.endpoint_variable}"
        return error

    def _no_bucket_error(self, kind: str = "bucket") -> BadInputError:
        return BadInputError(
            f"The {kind} {self._bucket!r} does not exist.",
            f"Create it, or correct its name. To use another server, set {self.endpoint_variable}.",
        )

    def _no_credentials_error(self) -> Exception:
        """Not a BadInputError: a machine's role can be slow to arrive after a boot, or its service can be down."""
        cause = f"There are no credentials for {self._url}."
        if self._accepted_client:
            return self._transient_error(cause)
        return StoreError(cause, self.credentials_remedy)
