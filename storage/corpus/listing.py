"""Expands a source into the files it names."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.errors import BadInputError
from ..store import urls
from .streams import filesystem, source_errors


class Found(NamedTuple):
    url: str
    size: int
    stamp: str
    """The modification time or ETag. Empty where there is none, so that the file is always hashed."""
    named: bool
    """Given by its own name, rather than found in a folder or by a glob."""
    hidden: bool = False


def find_files(path: str, outside: tuple[str, ...] = ()) -> list[Found]:
    """The files at `path`, sorted, leaving out whatever is in the folders `outside`."""
    folders = tuple(f"{url}/" for url in outside)
    with source_errors(path):
        found = _find_local(path, outside) if urls.is_local(path) else _find_remote(path)
        return sorted(file for file in found if not file.url.startswith(folders))


def _find_local(path: str, outside: tuple[str, ...]) -> Iterator[Found]:
    if os.path.exists(path) and not os.path.isdir(path):
        if not os.path.isfile(path):
            raise BadInputError(f"{path} is a pipe or device, which cannot be read twice.", "Save it to a file.")
        yield from _local_file(path, named=True)
        return
    seen: set[str] = set(map(os.path.realpath, outside))
    for match in [path] if os.path.isdir(path) else sorted(_glob(path)):
        yield from _walk(match, seen) if os.path.isdir(match) else _local_file(match, named=False)


def _glob(pattern: str) -> list[str]:
    # Brackets in the name of a folder that exists are part of that name.
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)


def _walk(folder: str, seen: set[str]) -> Iterator[Found]:
    if (real := os.path.realpath(folder)) in seen:  # a link that leads in a circle
        return
    seen.add(real)
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if _is_hidden(name):
            yield Found(path, 0, "", named=False, hidden=True)
        else:
            yield from _walk(path, seen) if os.path.isdir(path) else _local_file(path, named=False)


def _local_file(path: str, *, named: bool) -> Iterator[Found]:
    if os.path.exists(path) and stat.S_ISREG((status := os.stat(path)).st_mode):
        yield Found(path, status.st_size, str(status.st_mtime_ns), named)
    else:  # a broken link or a socket
        yield Found(path, 0, "", named, hidden=True)


def _find_remote(url: str) -> Iterator[Found]:
    try:
        remote, path = filesystem(url)
    except ValueError as error:
        raise BadInputError(f"Cannot read {url}: {error}", "Use a path, or a URL that fsspec knows.") from None
    try:
        info = remote.info(path)
    except FileNotFoundError as error:
        # Over HTTP, fsspec says this of any failure, also of a server that is down.
        if isinstance(cause := error.__cause__, OSError) and not isinstance(cause, FileNotFoundError):
            raise cause from None
        info = None
    if info and info["type"] == "file":
        yield Found(url, info["size"] or 0, _stamp(info), named=True)
        return
    try:
        listed = remote.find(path, detail=True) if info else remote.glob(path, detail=True)
    except FileNotFoundError:
        return
    chain = "".join(url.partition("::")[1:])  # as in zip://*.txt::s3://bucket/books.zip
    folder = path if info else folder_above_glob(path)
    for name, info in listed.items():
        if info["type"] == "file" and not name.endswith("/"):
            hidden = any(map(_is_hidden, name.removeprefix(folder).split("/")))
            yield Found(remote.unstrip_protocol(name) + chain, info["size"] or 0, _stamp(info), False, hidden)


def folder_above_glob(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _stamp(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in ("ETag", "etag", "blob_id", "mtime") if info.get(key)), "")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
