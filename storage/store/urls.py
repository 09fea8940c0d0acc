"""Paths and URLs as users write them."""

import os
import posixpath
import re

from ...core.errors import BadInputError

# A password before the host, or a signature or token in the query.
_SECRET = re.compile(r"://[^/\s]*:[^\s]*@|://\S*[?&][\w-]*(signature|sig|token|key|credential)=", re.IGNORECASE)


def is_local(url: str) -> bool:
    return "://" not in url


def refuse_secrets(text: str) -> None:
    if _SECRET.search(text):
        raise BadInputError(
            "A URL holds a password, token or signature, which would be copied into the store and the logs.",
            "Remove it, and give credentials through the environment, such as AWS_ACCESS_KEY_ID.",
        )


def absolute(path: str, base: str | None = None) -> str:
    """`path` as an absolute path or a URL. A relative one starts at `base`, else the working folder."""
    refuse_secrets(path)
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
