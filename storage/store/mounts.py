"""Tells a run, or data that it needs, that was deleted from one whose network share is not mounted.

Both look like a path with nothing at it. So this machine notes which folder it saw each in, by its inode.
Deleting a run leaves that folder. Without the share, the path leads to another folder, or to none.
"""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from ...core.caches import cache_folder
from ...core.errors import UnreachableError
from . import urls
from .sealed import digest_of


def note_mounted(url: str) -> None:
    """Call this when a run, a sweep or its data is at `url`."""
    if urls.is_local(url):
        with suppress(OSError):  # Without a note, a schedule only stays on for longer.
            note = _note_for(url)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(_parent_inode(url))


def require_mounted(url: str, *, is_scheduled: bool = False) -> None:
    """Refuses a path with nothing at it, if its share may be missing.

    A path that this machine has never seen may well be mistyped. But a run that `is_scheduled` was there once.
    """
    if not urls.is_local(url):
        return
    is_empty = _is_empty_folder(url)  # The run may be a mount point itself.
    if os.path.exists(url) and not is_empty:
        return
    try:
        noted = _note_for(url).read_text()
    except OSError:
        if not is_scheduled:
            return
    else:
        if noted == _parent_inode(url) and not is_empty:
            return
    remedy = "Mount it, and the run can go on."
    if is_scheduled:
        remedy += f" If it is gone for good: milepost schedule {shlex.quote(url)} --off"
    raise UnreachableError(f"Nothing is at {url} now, and its disk or network share may not be mounted.", remedy)


def _note_for(url: str) -> Path:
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
