"""Expands a source's path into the files that it names.

The path is a file, a folder or a glob, on this machine or on a server that fsspec knows. Each file is listed with its
size and its modification time or ETag, by which a later start sees that it has not changed.

The catch is that fsspec reports some failures as a missing file or an empty folder. A corpus would then lose files in
silence, so remote folders are walked here, and an outage or a refusal is never taken for a missing file.
"""

import glob
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import fsspec
from fsspec.utils import glob_translate

from ...core.errors import BadInputError
from ...storage.store import urls
from .files import Blob
from .remote import filesystem, is_transient, retried, source_errors, status_of
from .rules import CURRENT_RULES, Rules

IGNORE_FILE = ".gitignore"

_LISTS_ALL_AT_ONCE = ("s3", "gs", "az", "abfs", "hf")
"""These schemes give everything below a folder in one listing."""
_ALIAS_SCHEMES = ("az", "abfss", "gcs", "s3a")
"""Their back ends list files under another scheme, such as abfs:// for az://, and so outside their source."""
_STAMP_KEYS = ("ETag", "etag", "blob_id", "mtime")
"""Where the back ends put a value that changes with a file's content."""
_UNKNOWN_TO_THE_HUB = ("RepositoryNotFoundError", "RevisionNotFoundError", "GatedRepoError")


class Found(NamedTuple):
    """A file that was listed, and has not been opened yet."""

    blob: Blob
    named: bool
    """Given by its own name, rather than found in a folder or by a glob."""
    hidden: bool = False
    """It has a hidden name or is no regular file, so it is never read as data."""

    @property
    def url(self) -> str:
        return self.blob.url


def find_files(
    path: str,
    storage_options: Mapping[str, Any] | None = None,
    outside: tuple[str, ...] = (),
    rules: Rules = CURRENT_RULES,
) -> list[Found]:
    """Returns the files at `path`, sorted by URL. Whatever is in the folders `outside` is left out."""
    is_local = urls.is_local(path)
    options = json.dumps(storage_options, sort_keys=True) if storage_options and not is_local else ""
    excluded = tuple(f"{url}/" for url in outside)
    with source_errors(path, options):
        found = _find_local(path, outside) if is_local else _find_remote(path, options, rules)
        kept = [file for file in found if not f"{file.url}/".startswith(excluded)]
    return sorted(kept, key=lambda file: file.url)


def is_unchanged(blob: Blob) -> bool:
    """Says whether the file, or the archive that holds it, still has the size and stamp that it was listed with."""
    blob = blob.outermost
    with source_errors(blob.url, blob.options):
        if urls.is_local(blob.url):
            now = _local_file(blob.url, named=True).blob
        else:
            remote, path = retried(blob.url, lambda: filesystem(blob.url, blob.options), reaches_server=False)
            now = _remote_blob(blob.url, retried(blob.url, lambda: remote.info(path)), blob.options)
    return (now.size, now.stamp) == (blob.size, blob.stamp)


def _find_local(path: str, outside: tuple[str, ...]) -> Iterator[Found]:
    if os.path.exists(path) and not os.path.isdir(path):
        if not os.path.isfile(path):
            raise BadInputError(f"{path} is a pipe or device, which cannot be read twice.", "Save it to a file.")
        yield _local_file(path, named=True)
        return
    seen: set[str] = set(map(os.path.realpath, outside))  # These count as walked already, so they are not entered.
    matches = [path] if os.path.isdir(path) else sorted(_local_glob(path))
    for match in matches:
        if os.path.isdir(match):
            yield from _walk(match, seen)
        else:
            yield _local_file(match, named=False)


def _local_glob(pattern: str) -> list[str]:
    # Brackets in the name of a folder that exists are part of that name.
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)


def _walk(folder: str, seen: set[str]) -> Iterator[Found]:
    real_path = os.path.realpath(folder)
    if real_path in seen:  # A link may lead in a circle.
        return
    seen.add(real_path)
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name == IGNORE_FILE:  # It is no data, but its patterns will be read, so it needs its size.
            yield _local_file(path, named=False)._replace(hidden=True)
        elif is_hidden(name):
            yield Found(Blob(path, 0, ""), named=False, hidden=True)
        elif os.path.isdir(path):
            yield from _walk(path, seen)
        else:
            yield _local_file(path, named=False)


def _local_file(path: str, *, named: bool) -> Found:
    if os.path.exists(path):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return Found(Blob(path, status.st_size, str(status.st_mtime_ns)), named)
    return Found(Blob(path, 0, ""), named, hidden=True)  # It is a broken link or a socket.


def _find_remote(url: str, options: str, rules: Rules) -> Iterator[Found]:
    try:
        if url.startswith("hf://"):  # The Hub's clients, one for each thread, remember what they have listed.
            fsspec.get_filesystem_class("hf").clear_instance_cache()
        remote, path = retried(url, lambda: filesystem(url, options), reaches_server=False)
    except ValueError as error:
        if options:
            raise
        raise BadInputError(f"Cannot read {url}: {error}", "Use a path, or a URL that fsspec knows.") from None
    info = _unless_absent(url, lambda: remote.info(path))
    if info and info["type"] == "file":
        yield Found(_remote_blob(url, info, options), named=True)
        return

    _, separator, archive_url = url.partition("::")  # as in zip://*.txt::s3://bucket/books.zip
    scheme = url.partition("://")[0]
    if info:
        folder = path
        listed = _files_below(url, remote, folder, depth=None)
    else:
        folder = folder_above_glob(path)
        listed = _remote_glob(url, remote, path)
    for name, info in listed.items():
        if info["type"] != "file" or name.endswith("/"):
            continue
        keeps_scheme = rules >= Rules.V3 and scheme in _ALIAS_SCHEMES
        file_url = f"{scheme}://{name}" if keeps_scheme else remote.unstrip_protocol(name)
        if rules >= Rules.V3 and scheme in ("http", "https"):
            if file_url.partition("?")[0].endswith("/"):  # A web server's index links to itself, in other orders.
                continue
            urls.refuse_secrets(file_url)  # An index may hold signed links.
            info = retried(url, partial(remote.info, name))  # An index gives no sizes.
        hidden = any(map(is_hidden, name.removeprefix(folder).split("/")))
        yield Found(_remote_blob(file_url + separator + archive_url, info, options), named=False, hidden=hidden)


def _unless_absent(url: str, request: Callable[[], Any]) -> Any:
    """Returns None if the server says that nothing is there."""
    try:
        return retried(url, request)
    except FileNotFoundError as error:
        # fsspec says this of any failure over HTTP, and of a data set that the Hub keeps from us.
        is_refused = status_of(error) in (401, 403) and not glob.has_magic(url.partition("?")[0])
        is_unknown_to_the_hub = type(error.__cause__).__name__ in _UNKNOWN_TO_THE_HUB
        if is_transient(error) or is_refused or is_unknown_to_the_hub:
            raise
        return None


def _remote_glob(url: str, remote: Any, pattern: str) -> dict[str, Any]:
    """fsspec's own `glob` takes a folder that it fails to list for an empty one, which would lose files in silence."""
    is_web = pattern.startswith(("http://", "https://"))
    if not glob.has_magic(pattern.partition("?")[0] if is_web else pattern):
        return {}
    folder = folder_above_glob(pattern)
    depth = None if "**" in pattern else len(pattern.removeprefix(folder).strip("/").split("/"))
    matches = re.compile(glob_translate(pattern)).match
    return {name: info for name, info in _files_below(url, remote, folder, depth).items() if matches(name)}


def _files_below(url: str, remote: Any, folder: str, depth: int | None) -> dict[str, Any]:
    """Returns fsspec's details of each file, down to `depth` levels. With None there is no limit."""
    if depth is None and url.partition("://")[0] in _LISTS_ALL_AT_ONCE:
        return _unless_absent(url, lambda: remote.find(folder, detail=True)) or {}
    files = {}
    for info in _unless_absent(url, lambda: remote.ls(folder, detail=True)) or ():
        if info["type"] != "directory":
            files[info["name"]] = info
        elif depth != 1 and info["name"].rstrip("/") != folder.rstrip("/"):
            depth_left = None if depth is None else depth - 1
            files |= _files_below(url, remote, info["name"], depth_left)
    return files


def folder_above_glob(pattern: str) -> str:
    """Returns the deepest folder of `pattern` that has no wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _remote_blob(url: str, info: dict[str, Any], options: str) -> Blob:
    stamp = next((str(info[key]) for key in _STAMP_KEYS if info.get(key)), "")
    return Blob(url, info["size"] or 0, stamp, options=options)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
