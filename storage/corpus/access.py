"""Reaches a file on this machine or through fsspec, and explains what goes wrong."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import fsspec

from ...core.config.storage_options import with_variables
from ...core.errors import BadInputError, MilepostError, UnreachableError
from ..store import urls
from .outages import is_transient, retried, seconds_to_wait, status_of

REMOTE_BLOCK_BYTES = 8 << 20
_BUFFER_BYTES = 1 << 16

_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "azure", "gcsfs", "google", "huggingface_hub", "httpx")


def filesystem(url: str, options: str) -> tuple[Any, str]:
    """`options` is the JSON text of a source's `storage_options`, or is empty."""
    fresh = {"use_listings_cache": False} if url.startswith(("s3://", "gs://", "az://")) else {}
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **fresh | with_variables(json.loads(options or "{}"))[0]))


@contextmanager
def source_errors(url: str, options: str) -> Iterator[None]:
    """Each fsspec back end raises errors of its own, and many are not OSErrors."""
    try:
        yield
    except MilepostError:
        raise
    except Exception as error:
        if not (ours := _explained(error, url, options)):
            raise
        raise ours from None if options else error  # The client's own error may quote a secret.


def _explained(error: Exception, url: str, options: str) -> MilepostError | None:
    remote = type(error).__module__.startswith(_CLIENTS)
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
        problem = str(error.__cause__)  # Over HTTP, fsspec says of any failure that the file is not found.
    else:
        problem = str(getattr(error, "strerror", None) or error)
    for name, value in with_variables(json.loads(options or "{}"))[1].items():
        problem = problem.replace(value, f"${name}")
    if is_transient(error):
        return _unreachable(error, url, problem)
    if isinstance(error, ValueError) and re.search("range requests|seek streaming", problem):
        return BadInputError(f"The server of {url} cannot send part of a file.", "Download it first.")
    if options and isinstance(error, TypeError | ValueError):
        return BadInputError(f"Cannot read {url}: {problem}", "Correct `storage_options` on this source.")
    if remote or isinstance(error, OSError | ImportError):
        return BadInputError(
            f"Cannot read {url}: {problem}", "Check the path, its permissions and your credentials, then run again."
        )
    return None


def _unreachable(error: Exception, url: str, problem: str) -> UnreachableError:
    if not (status := status_of(error)):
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
        self._url, self._options, self._block_bytes = url, options, block_bytes
        self._remote: Any = None
        """It is kept, since a chained file system closes its archive when it is dropped."""
        self._file: Any = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._ask(lambda file: file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._ask(lambda file: file.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        def attempt() -> Any:
            try:
                if self._file is None:
                    self._remote, path = filesystem(self._url, self._options)
                    self._file = self._remote.open(path, "rb", block_size=self._block_bytes)
                    self._file.seek(self._position)
                result = request(self._file)
            except Exception:
                self._disconnect()
                raise
            self._position = self._file.tell()
            return result

        # It is explained here, since a decompressor or Parquet's reader would take the client's error for damage.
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
