"""A store in a folder, on a local disk or a network share.

A kill or a power cut must never leave half a file under its final name. So each file is written under a temporary name,
synced, and then renamed or hard-linked into place. fsspec's local writes are neither atomic, exclusive nor synced, so
this uses `os`. On a file system without hard links, a kill can still tear a file that `create` is writing.

A deleted run and one whose share is not mounted both look like a path with nothing at it. To tell them apart, this
machine notes the inode of a run's parent folder in its cache. Deleting the run leaves that folder in place. Without the
share, the parent's path leads to another folder or to none.
"""

import errno
import os
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.errors import StoreError, UnreachableError
from ...core.host import cache_folder
from . import urls
from .backend import TransientError
from .records import digest_of

PARTIAL = ".partial"
"""Files are written here, and given their name once they are whole."""

# A network share reports these while its server is away.
_TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EAGAIN, errno.EHOSTDOWN}
# A file system reports one of these if it cannot make hard links, or cannot sync a folder.
_UNSUPPORTED_ERRNOS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EINVAL}


class DiskFullError(StoreError):
    """The disk has no room for a file, or the quota is used up."""


class Folder:
    """The `Backend` for a path."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._translating_errors(), open(self._root / path, "rb") as file:
            start = start or 0
            file.seek(start)
            if end is None:
                return file.read()
            return file.read(end - start)

    def write(self, path: str, data: bytes) -> None:
        with self._translating_errors(), self._staged(data, self._root / path) as staged:
            os.replace(staged, self._root / path)

    def create(self, path: str, data: bytes) -> None:
        target = self._root / path
        with self._translating_errors(), self._staged(data, target) as staged:
            try:
                os.link(staged, target)  # Unlike a rename, this fails if the name is taken.
            except OSError as error:
                if error.errno not in _UNSUPPORTED_ERRNOS:
                    raise
                # Without hard links, O_EXCL still picks one winner. A kill can leave its file torn,
                # which readers notice from the hash that every such file carries.
                staged.unlink()  # Its room is needed, or a full disk would tear the file too.
                _write_new(target, data)

    def copy(self, url: str, path: str) -> bool:
        return False  # A hard link would share any later damage with its source.

    def free_bytes(self) -> int:
        nearest_existing = next(folder for folder in (self._root, *self._root.parents) if folder.is_dir())
        return shutil.disk_usage(nearest_existing).free

    def retention(self, path: str) -> None:
        return None

    def names(self, folder: str) -> list[str]:
        with self._translating_errors():
            try:
                with os.scandir(self._root / folder) as entries:
                    return [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries]
            except (FileNotFoundError, NotADirectoryError):
                return []

    def sizes(self, folder: str) -> dict[str, int]:
        root = self._root / folder
        sizes = {}
        with self._translating_errors():
            for parent, _, names in os.walk(root):
                prefix = "" if parent == str(root) else f"{os.path.relpath(parent, root)}/"
                for name in names:
                    with suppress(FileNotFoundError):  # A live run deletes files.
                        sizes[prefix + name] = os.lstat(f"{parent}/{name}").st_size
        return sizes

    def delete(self, path: str) -> None:
        with self._translating_errors(), suppress(FileNotFoundError):
            if path.endswith("/"):
                with suppress(OSError):  # A folder that still holds someone else's files stays.
                    os.rmdir(self._root / path)
            else:
                os.unlink(self._root / path)

    def age(self, path: str) -> float:
        with self._translating_errors():
            written = os.stat(self._root / path).st_mtime
        return self._now() - written

    def discard_partial_writes(self) -> None:
        for name in self.names(PARTIAL):
            if re.fullmatch("[0-9a-f]{32}", name):
                self.delete(f"{PARTIAL}/{name}")

    def _now(self) -> float:
        """Reads the file system's clock from a new file. A network share stamps files with the server's time."""
        probe = self._root / PARTIAL / secrets.token_hex(16)
        try:
            probe.touch(exist_ok=False)
            now = probe.stat().st_mtime
            probe.unlink()
        except OSError:  # The folder is read-only.
            return time.time()
        return now

    @contextmanager
    def _staged(self, data: bytes, target: Path) -> Iterator[Path]:
        """Yields a synced temporary file that holds `data`, for the block to move or link to `target`."""
        staged = self._root / PARTIAL / secrets.token_hex(16)
        try:
            _make_folder(staged.parent)
            _write_new(staged, data)
            _make_folder(target.parent)
            yield staged
            _sync_folder(target.parent)
        except FileNotFoundError as error:
            raise TransientError(f"another process cleaned up {error.filename}") from error
        finally:
            with suppress(OSError):
                staged.unlink()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, FileExistsError):
            raise
        except OSError as error:
            if error.errno in _TRANSIENT_ERRNOS:
                raise TransientError(str(error)) from error
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(
                    f"The disk that holds {self._root} is full.",
                    "Free some space, as with `milepost prune RUN --set keep.last=2` or `milepost delete`, "
                    "and run again. Every commit so far is intact.",
                ) from error
            raise StoreError(
                f"Cannot use {error.filename or self._root}: {error.strerror}.",
                f"Check that {self._root} is a folder that you may read and write.",
            ) from error


def _write_new(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _make_folder(folder: Path) -> None:
    """Works as `mkdir -p` does, but each new folder survives a power cut."""
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)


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
