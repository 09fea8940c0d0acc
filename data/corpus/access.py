"""Opens a corpus file on this machine, or on a server through fsspec.

Reading a large file from a server takes long enough for the connection to fail. So a remote file is opened again after
a failed read, and goes on from the same byte. An error that remains is turned into one with a cause and a remedy. The
catch is that a client's error may quote a secret from `storage_options`, so each is replaced by its variable's name.

`options` is everywhere the JSON text of a source's `storage_options`, or is empty.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import fsspec

from ...core.config.storage_options import with_variables
from ...core.errors import BadInputError, MilepostError, UnreachableError
from ...storage.store import urls
from .outages import is_transient, retried, seconds_to_wait, status_of

REMOTE_BLOCK_BYTES = 8 << 20
"""Bytes that one request fetches. Large blocks spread the cost of a request over much data."""
_BUFFER_BYTES = 1 << 16
"""Small reads are served from a buffer of this size, so that each does not pay for the retry logic."""

_CLIENT_PACKAGES = ("botocore", "aiobotocore", "aiohttp", "azure", "gcsfs", "google", "huggingface_hub", "httpx")


def filesystem(url: str, options: str) -> tuple[Any, str]:
    """Returns the fsspec file system of `url`, and the path within it."""
    settings, _ = with_variables(json.loads(options or "{}"))
    if url.startswith(("s3://", "gs://", "az://")):
        # A cached listing would hide files that have changed since.
        settings = {"use_listings_cache": False} | settings
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **settings))


@contextmanager
def source_errors(url: str, options: str) -> Iterator[None]:
    """Turns the errors of a source into ours. Each fsspec back end has its own, and many are not OSErrors."""
    try:
        yield
    except MilepostError:
        raise
    except Exception as error:
        explained = _explained(error, url, options)
        if not explained:
            raise
        if options:
            raise explained from None  # The client's own error may quote a secret.
        raise explained from error


def _explained(error: Exception, url: str, options: str) -> MilepostError | None:
    """Returns None for an error that is not the source's fault."""
    is_from_client = type(error).__module__.startswith(_CLIENT_PACKAGES)
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
        problem = str(error.__cause__)  # Over HTTP, fsspec says of any failure that the file is not found.
    else:
        problem = str(getattr(error, "strerror", None) or error)
    _, variables = with_variables(json.loads(options or "{}"))
    for name, value in variables.items():
        problem = problem.replace(value, f"${name}")
    if is_transient(error):
        return _unreachable(error, url, problem)
    if isinstance(error, ValueError) and re.search("range requests|seek streaming", problem):
        return BadInputError(f"The server of {url} cannot send part of a file.", "Download it first.")
    if options and isinstance(error, TypeError | ValueError):
        return BadInputError(f"Cannot read {url}: {problem}", "Correct `storage_options` on this source.")
    if is_from_client or isinstance(error, OSError | ImportError):
        return BadInputError(
            f"Cannot read {url}: {problem}", "Check the path, its permissions and your credentials, then run again."
        )
    return None


def _unreachable(error: Exception, url: str, problem: str) -> UnreachableError:
    status = status_of(error)
    if not status:
        return UnreachableError(
            f"{url} cannot be reached: {problem}", "Check the network and the address, then run again."
        )
    seconds = seconds_to_wait(error)
    when = f"in {seconds:,.0f} seconds, as it asks" if seconds >= 1 else "later"
    return UnreachableError(
        f"The server of {url} is busy or down: it answers with status {status}.",
        f"Run again {when}. What is already tokenized is kept.",
    )


class _RemoteFile(io.RawIOBase):
    """A file that is opened again after a failed read, and goes on from where it was."""

    def __init__(self, url: str, options: str, block_bytes: int) -> None:
        self._url = url
        self._options = options
        self._block_bytes = block_bytes
        self._filesystem: Any = None
        """A reference is kept, since a chained file system (zip://…::s3://…) closes its archive once it is dropped."""
        self._file: Any = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._request(lambda file: file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._request(lambda file: file.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            file.close()

    def _request(self, request: Callable[[Any], Any]) -> Any:
        def attempt() -> Any:
            try:
                if self._file is None:
                    self._filesystem, path = filesystem(self._url, self._options)
                    self._file = self._filesystem.open(path, "rb", block_size=self._block_bytes)
                    self._file.seek(self._position)
                result = request(self._file)
            except Exception:
                self._disconnect()
                raise
            self._position = self._file.tell()
            return result

        # Errors are translated this early, or a decompressor or Parquet's reader would take them for a damaged file.
        with source_errors(self._url, self._options):
            return retried(self._url, attempt)


@contextmanager
def open_url(url: str, options: str = "", block_bytes: int = REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    with source_errors(url, options):
        if urls.is_local(url):
            with open(url, "rb") as file:
                yield file
        else:
            with io.BufferedReader(_RemoteFile(url, options, block_bytes), _BUFFER_BYTES) as remote:
                yield remote
