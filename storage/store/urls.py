"""Paths and URLs as users write them.

A location is a plain string: a URL if it contains `://`, and a local path otherwise. Locations are copied into the
store and the logs, so one that holds a password or a token is refused when it is first resolved.
"""

import os
import posixpath

from ...core.errors import BadInputError
from ...core.redaction import redact_text, redact_url


def is_local(url: str) -> bool:
    return "://" not in url


def refuse_secrets(text: str) -> None:
    """Raises BadInputError if any URL in `text` can carry a secret."""
    if redact_text(text) != text:
        raise secret_in_url_error("A URL")


def secret_in_url_error(what: str) -> BadInputError:
    """Returns the error for a URL with a secret. `what` is shown, so it must not hold the secret itself."""
    return BadInputError(
        f"{what} holds a password, a token or a query, which would be copied into the store and the logs.",
        "Remove that part. A bucket takes credentials from the environment, such as AWS_ACCESS_KEY_ID. "
        "A source of text takes them in `storage_options`, with $NAME for each secret in the environment: "
        "{headers: {Authorization: 'Bearer ${TOKEN}'}} for a login, "
        "or {params: {format: csv, sig: $SIG}} for a query. Download any other file first.",
    )


def absolute(path: str, base: str | None = None) -> str:
    """Returns `path` as an absolute path or a URL. A relative one starts at `base`, or else at the working folder."""
    redacted = redact_url(path)
    if redacted != path:
        raise secret_in_url_error(redacted)
    if "\0" in path:
        raise BadInputError(f"{path!r} is not a path.", "Remove the NUL character from it.")
    path = os.path.expanduser(path.removeprefix("file://"))
    if not is_local(path):
        return path.rstrip("/")
    if base is None or is_local(base) or os.path.isabs(path):
        return os.path.abspath(os.path.join(base or "", path))
    scheme, _, folder = base.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(folder, path))}"


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def basename(url: str) -> str:
    return url.rpartition("/")[2]


def exists_locally(url: str) -> bool:
    return is_local(url) and os.path.exists(url)


def is_local_file(url: str) -> bool:
    return is_local(url) and os.path.isfile(url)
