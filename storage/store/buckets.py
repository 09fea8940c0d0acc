"""What the back ends for object stores have in common."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from ...core.errors import BadInputError, MilepostError, StoreError
from ...core.redaction import redact_text
from .backend import TransientError

CONNECT_SECONDS, READ_SECONDS, CONNECTIONS = 5, 60, 32

_clients: dict[object, Any] = {}
"""Making a client takes a quarter of a second, so they are shared. None survives a fork or a change of settings."""


class Bucket(ABC):
    """A store under a prefix of a bucket. Its client never retries, so that the Store knows what was sent twice."""

    variables: ClassVar[tuple[str, ...]]
    """The environment variables that configure the client start with one of these."""
    endpoint: ClassVar[str]
    """This variable names the server."""
    on_credentials: ClassVar[str]
    """This is the remedy when the server refuses."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._settings = frozenset(item for item in os.environ.items() if item[0].startswith(self.variables))
        self._accepted = None
        """The server has accepted this client's credentials."""

    @abstractmethod
    def _connect(self) -> Any:
        """Makes a client from the environment."""

    @abstractmethod
    def _translate(self, error: Exception, path: str) -> Exception:
        """Turns any error of the client into one that the seam knows."""

    def copy(self, url: str, path: str) -> bool:
        return False

    def discard_partial_writes(self) -> None:
        return  # The server drops an upload that was cut short.

    def free_bytes(self) -> None:
        return None

    def _folder_key(self, folder: str) -> str:
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _files_below(self, folder: str, sizes: dict[str, int]) -> dict[str, int]:
        """A console marks a folder with a key that ends in a slash, which is no file."""
        prefix = self._folder_key(folder)
        return {key.removeprefix(prefix): size for key, size in sizes.items() if not key.endswith("/")}

    @contextmanager
    def _asking(self, path: str) -> Iterator[Any]:
        """Gives the client, and translates its errors."""
        key, client = (type(self), os.getpid(), self._settings), None
        try:
            client = _clients.get(key) or _clients.setdefault(key, self._connect())
            yield client
            self._accepted = client
        except Exception as error:
            ours = self._translate(error, path)
            if isinstance(ours, MilepostError) or re.search("ExpiredToken|no credentials", str(ours)):
                _clients.pop(key, None)  # The next client reads the credentials again.
            if isinstance(ours, BadInputError) and client and client is self._accepted:
                ours = self._no_answer(ours.cause)  # They may have been replaced since, so a new client gets a try.
            raise ours from None  # The client's own error may quote a signed URL.

    def _for_status(self, status: int, code: str, path: str) -> Exception:
        """Translates the replies that mean the same to every provider."""
        if status == 412:
            return FileExistsError(path)
        if status == 416:
            return EOFError(path)
        if status == 501:
            return NotImplementedError(code)
        if status == 507:
            return StoreError(f"{self._url} is full ({code}).", "Free some space or raise the quota.")
        if status >= 500 or status in (404, 408, 409, 429):
            return self._no_answer(f"{status} {code}")
        if status in (401, 403):
            return BadInputError(f"{self._url} refused access ({code}).", self.on_credentials)
        return StoreError(f"{self._url} refused a request for {path!r} ({status} {code}).", self.on_credentials)

    def _no_answer(self, cause: str) -> TransientError:
        error = TransientError(redact_text(cause))  # Each retry logs it.
        error.what_to_check = f"the network and {self.endpoint}"
        return error

    def _no_bucket(self, kind: str = "bucket") -> BadInputError:
        return BadInputError(
            f"The {kind} {self._bucket!r} does not exist.",
            f"Create it, or correct its name. To use another server, set {self.endpoint}.",
        )

    def _no_credentials(self) -> Exception:
        """This is no bad input: a machine's role can be slow to arrive after a boot, or its service can be down."""
        cause = f"There are no credentials for {self._url}."
        return self._no_answer(cause) if self._accepted else StoreError(cause, self.on_credentials)
