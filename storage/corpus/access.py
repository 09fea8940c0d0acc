"""Reaches a file on this machine or through fsspec, and explains what goes wrong."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import fsspec

from ...core.config.storage_options import with_variables
from ...core.errors import BadInputError, MilepostError, UnreachableError
from ..store import urls

REMOTE_BLOCK_BYTES = 8 << 20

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
    problem = str(getattr(error, "strerror", None) or error)
    for name, value in with_variables(json.loads(options or "{}"))[1].items():
        problem = problem.replace(value, f"${name}")
    if isinstance(error, ConnectionError | TimeoutError) or (remote and re.search("Connect|Timeout", repr(error))):
        return UnreachableError(
            f"{url} cannot be reached: {problem}", "Check the network and the address, then run again."
        )
    if isinstance(error, ValueError) and re.search("range requests|seek streaming", problem):
        return BadInputError(f"The server of {url} cannot send part of a file.", "Download it first.")
    if options and isinstance(error, TypeError | ValueError):
        return BadInputError(f"Cannot read {url}: {problem}", "Correct `storage_options` on this source.")
    if remote or isinstance(error, OSError | ImportError):
        return BadInputError(
            f"Cannot read {url}: {problem}", "Check the path, its permissions and your credentials, then run again."
        )
    return None


@contextmanager
def open_url(url: str, options: str = "", block_bytes: int = REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    with source_errors(url, options):
        if urls.is_local(url):
            with open(url, "rb") as file:
                yield file
        else:
            remote, path = filesystem(url, options)
            with remote.open(path, "rb", block_size=block_bytes) as file:
                yield file
