"""Unpacks zip and tar archives into this machine's cache.

A tar can only be read from its start, and readers need to seek, so each archive is unpacked once. Members are stored
under numbers, so no name in an archive ever becomes a path.

The catch is disk space. The copies are needed only until their tokens are stored. So every process that reads from the
cache holds a shared lock on it, and the last one to finish deletes all the copies.
"""

import errno
import fcntl
import json
import os
import posixpath
import secrets
import shutil
import stat
import tarfile
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from ...core.errors import BadInputError, StoreError
from ...core.host import cache_folder
from ...core.text import format_bytes
from ...storage.store import digest_of
from .compression import DECOMPRESSION_ERRORS, damaged_archive_error, decompressed
from .files import Blob
from .remote import open_url

MAX_EXPANSION = 200
"""An archive may unpack to this many times its size, which stops a zip bomb. Prose unpacks to four or five times."""
ALWAYS_ALLOWED_BYTES = 10**9
"""Any archive may unpack to this many bytes, however small it is."""
MAX_MEMBERS = 5_000_000
"""Empty files take no bytes, but each takes an inode and an entry of the index."""

_KEEP_SECONDS = 7 * 24 * 3600
"""A copy that goes unused for this long is deleted. A cluster's worker never ends a preparation, so it frees none."""
_COPY_BYTES = 1 << 20
_INDEX = "index.json"
"""Maps the names of the members to their numbers. A folder that has it is a complete copy."""
_PROCESS_NONCE = secrets.token_hex(8)

_shared_locks: dict[Path, IO[bytes]] = {}
"""The open lock file of each cache that this process reads from."""
_shared_locks_mutex = threading.Lock()


class Member(NamedTuple):
    """A file in an unpacked archive."""

    number: int | None
    """The name of its copy in the cache. A link or a device has no content, and so no number."""
    size: int


class _Entry(NamedTuple):
    """A file as the zip or tar reader gives it."""

    name: str
    size: int
    content: IO[bytes] | None
    hard_link_to: str = ""
    """The name of the member that has its content, if it is a hard link."""


def is_archive(head: bytes) -> bool:
    """Recognises zip and tar. `head` is the start of a file, after any decompression."""
    is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06"))  # The second is an empty zip.
    is_tar = head[257:263] in (b"ustar\0", b"ustar ")
    return is_zip or is_tar


def require_within_limits(archive: Blob, size: int, members: int) -> None:
    limit = max(MAX_EXPANSION * archive.size, ALWAYS_ALLOWED_BYTES)
    if size > limit or members > MAX_MEMBERS:
        excess = f"{MAX_MEMBERS:,} files" if members > MAX_MEMBERS else format_bytes(limit)
        raise BadInputError(
            f"{archive.url} unpacks to more than {excess}, which is the limit for an archive of its size.",
            "If you trust it, unpack it yourself and name the folder.",
        )


def readable_url(blob: Blob) -> str:
    """Returns where the file's bytes can be opened. For a member of an archive, that is in the cache."""
    if not blob.archive:
        return blob.url
    name = blob.url.removeprefix(f"{blob.archive.url}/")
    member = members_of(blob.archive).get(name)
    if not member:
        raise BadInputError(f"{blob.archive.url} no longer holds {blob.url}.", "Run the config again.")
    return str(_folder_of(blob.archive) / str(member.number))


def members_of(archive: Blob) -> dict[str, Member]:
    """Returns the members by name. The archive is unpacked first, unless the cache has it."""
    folder = _folder_of(archive)
    _start_reading(folder.parent)
    index = folder / _INDEX
    if not index.exists():
        _unpack(archive, folder)
    return _read_index(index)


def _start_reading(cache: Path) -> None:
    # Where the file system has no locks, nobody can lock the cache to free it either, so reading is safe.
    with _shared_locks_mutex, suppress(OSError):
        if cache not in _shared_locks:
            cache.mkdir(parents=True, exist_ok=True)
            _shared_locks[cache] = cache.with_suffix(".lock").open("a+b")
            fcntl.flock(_shared_locks[cache], fcntl.LOCK_SH)


def release_unpacked_archives() -> None:
    """Lets another process free the copies. One that is needed after all is unpacked again."""
    with _shared_locks_mutex:
        while _shared_locks:
            _, lock_file = _shared_locks.popitem()
            lock_file.close()


def delete_unpacked_archives() -> None:
    """Deletes every unpacked archive, unless another process is reading some."""
    release_unpacked_archives()
    cache = _archives_folder(os.environ.get("MILEPOST_CACHE"))
    # An OSError means that another process holds the lock, or that nothing was ever unpacked.
    with suppress(OSError), cache.with_suffix(".lock").open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for folder in cache.iterdir():
            _delete(folder)


def _delete(folder: Path) -> None:
    # The index goes first, so that what a kill leaves behind never passes for a complete copy.
    (folder / _INDEX).unlink(missing_ok=True)
    shutil.rmtree(folder)


def _folder_of(archive: Blob) -> Path:
    # Without a modification time or an ETag, nothing says that another process's copy is still good.
    version = archive.stamp or _PROCESS_NONCE
    return _archives_folder(os.environ.get("MILEPOST_CACHE")) / digest_of([archive.url, archive.size, version])


@lru_cache
def _archives_folder(_setting: str | None) -> Path:
    """Cached for each value of MILEPOST_CACHE, since reading the table of mounts for every member is too slow."""
    return cache_folder() / "archives"


@lru_cache(maxsize=4096)
def _read_index(index: Path) -> dict[str, Member]:
    index.parent.touch()  # This marks the copy as used, for `_delete_unused`.
    return {name: Member(*member) for name, member in json.loads(index.read_bytes()).items()}


def _delete_unused(cache: Path) -> None:
    for folder in cache.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEEP_SECONDS:
                _delete(folder)


def _unpack(archive: Blob, folder: Path) -> None:
    """Unpacks into a temporary folder and renames that, so that other processes see a whole copy or none."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _delete_unused(folder.parent)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staged:
            members = _write_members(archive, Path(staged))
            Path(staged, _INDEX).write_text(json.dumps(members))
            if not (folder / _INDEX).exists():
                shutil.rmtree(folder, ignore_errors=True)
                os.rename(staged, folder)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:  # ENOTEMPTY means that another process has unpacked it meanwhile.
            raise _no_room(archive, folder, error) from None


def _no_room(archive: Blob, folder: Path, error: OSError) -> StoreError:
    return StoreError(
        f"{archive.url} cannot be unpacked into {folder.parent}: {error.strerror}.",
        "Free some space, or set MILEPOST_CACHE to a folder with more room.",
    )


def _write_members(archive: Blob, folder: Path) -> dict[str, Member]:
    members: dict[str, Member] = {}
    total_bytes = 0
    with open_url(readable_url(archive), archive.options) as raw, decompressed(raw, archive.url) as file:
        is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
        file.seek(0)
        try:
            entries = _zip_entries(file, archive.url) if is_zip else _tar_entries(file)
            for number, entry in enumerate(entries):
                total_bytes += entry.size
                require_within_limits(archive, total_bytes, members=number + 1)
                if entry.content:
                    with open(folder / str(number), "wb") as copy:
                        shutil.copyfileobj(entry.content, copy, _COPY_BYTES)
                    member = Member(number, entry.size)
                else:
                    member = members.get(_normalized_name(entry.hard_link_to), Member(None, 0))
                members[_normalized_name(entry.name)] = member  # As on disk, the later of two with one name stays.
        except (zipfile.BadZipFile, tarfile.TarError, *DECOMPRESSION_ERRORS) as error:
            raise damaged_archive_error(archive.url, error) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _no_room(archive, folder, error) from None
            raise
    return members


def _normalized_name(name: str) -> str:
    """Windows may write backslashes, and a name in another encoding has bytes that JSON cannot hold."""
    path = posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")
    return path.encode(errors="backslashreplace").decode()


def _zip_entries(file: IO[bytes], url: str) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            unix_mode = info.external_attr >> 16
            if stat.S_ISLNK(unix_mode):
                yield _Entry(info.filename, 0, None)
            elif not info.is_dir():
                try:
                    content = archive.open(info)
                except RuntimeError:
                    raise BadInputError(
                        f"{url} is encrypted, or compressed in a way that Python cannot read.",
                        "Unpack it yourself, and name the folder.",
                    ) from None
                with content:
                    yield _Entry(info.filename, info.file_size, content)


def _tar_entries(file: IO[bytes]) -> Iterator[_Entry]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for info in archive:
            if info.isreg():
                yield _Entry(info.name, info.size, archive.extractfile(info))
            elif not info.isdir():
                yield _Entry(info.name, 0, None, hard_link_to=info.linkname if info.islnk() else "")
        # tarfile takes a missing or damaged header for the end. A whole archive ends in zeros and nothing else.
        file.seek(archive.offset)
        last_blocks = iter(lambda: file.read(_COPY_BYTES), b"")
        are_zeros = [not block.strip(b"\0") for block in last_blocks]
        if not are_zeros or not all(are_zeros):
            raise tarfile.ReadError("it does not end where its last readable file does")
