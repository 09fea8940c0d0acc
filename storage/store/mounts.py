"""Tells a deleted run, or deleted data, from one whose network share is not mounted.

Both look like a path with nothing at it, but a schedule should end for the first and wait for the second. So whenever
this machine sees a run, it notes the inode of the run's parent folder in its cache. Deleting the run leaves that folder
in place. Without the share, the parent's path leads to another folder or to none.
"""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from ...core.caches import cache_folder
from ...core.errors import UnreachableError
from . import urls
from .records import digest_of


def note_mounted(url: str) -> None:
    """Remembers the parent folder of `url`. Call it after finding a run, a sweep or its data there."""
    if not urls.is_local(url):
        return
    with suppress(OSError):  # Without the note, the worst case is that a schedule stays on for longer.
        note = _note_path(url)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(_parent_inode(url))


def require_mounted(url: str, *, is_scheduled: bool = False) -> None:
    """Raises UnreachableError if nothing is at `url` and its share may be missing.

    A path that this machine has never seen passes, since it may just be mistyped. With `is_scheduled` it does not,
    because a run that has a schedule was there once.
    """
    if not urls.is_local(url):
        return
    is_empty = _is_empty_folder(url)  # The run may be a mount point itself.
    if os.path.exists(url) and not is_empty:
        return
    try:
        noted_inode = _note_path(url).read_text()
    except OSError:
        if not is_scheduled:
            return
    else:
        # The parent is the same folder as before, so the share is mounted and the run was deleted.
        if noted_inode == _parent_inode(url) and not is_empty:
            return
    remedy = "Mount it, and the run can go on."
    if is_scheduled:
        remedy += f" If it is gone for good: milepost schedule {shlex.quote(url)} --off"
    raise UnreachableError(f"Nothing is at {url} now, and its disk or network share may not be mounted.", remedy)


def _note_path(url: str) -> Path:
    return cache_folder() / "mounts" / digest_of(url)


def _parent_inode(url: str) -> str:
    try:
        return str(os.stat(urls.parent(url)).st_ino)
    except OSError:
        return "missing"


def _is_empty_folder(url: str) -> bool:
    try:
        return not os.listdir(url)
    except OSError:
        return False
