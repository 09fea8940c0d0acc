"""Unpacks zip and tar archives into this machine's cache, since a tar can only be read from its start.

Members are stored under numbers, so no name in an archive ever becomes a path. The copies are needed only until
their tokens are stored. Every process that reads any shares a lock, and the last one to finish deletes them all.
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

from ...core.caches import cache_folder
from ...core.errors import BadInputError, StoreError
from ...core.units import format_bytes
from ..store import digest_of
from .access import open_url
from .compression import DAMAGE, damaged_archive, decompressed
from .files import Blob

MAX_EXPANSION, MAX_BYTES_OF_ANY = 200, 10**9
"""An archive may unpack to this many times its size, or to this many bytes. Prose unpacks to four or five times."""
MAX_MEMBERS = 5_000_000

_KEEP_SECONDS = 7 * 24 * 3600
"""This bounds the cache of a machine that only works for a cluster, where no preparation ends."""
_INDEX = "index.json"
_THIS_PROCESS = secrets.token_hex(8)

_shared_locks: dict[Path, IO[bytes]] = {}
"""This process reads from these caches."""
_changing_locks = threading.Lock()


class Member(NamedTuple):
    number: int | None
    """A link or a device has no content, and so no number."""
    size: int


class _Entry(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None
    same_as: str = ""
    """A hard link names the member that has its content."""


def is_archive(head: bytes) -> bool:
    """`head` is the start of a file, after any decompression."""
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06")) or head[257:263] in (b"ustar\0", b"ustar ")


def require_within_limits(archive: Blob, size: int, members: int) -> None:
    limit = max(MAX_EXPANSION * archive.size, MAX_BYTES_OF_ANY)
    if size > limit or members > MAX_MEMBERS:
        excess = f"{MAX_MEMBERS:,} files" if members > MAX_MEMBERS else format_bytes(limit)
        raise BadInputError(
            f"{archive.url} unpacks to more than {excess}, which is the limit for an archive of its size.",
            "If you trust it, unpack it yourself and name the folder.",
        )


def readable_url(blob: Blob) -> str:
    """Gives the place of the file's bytes. For a member of an archive, that is in the cache."""
    if not blob.archive:
        return blob.url
    if not (member := members_of(blob.archive).get(blob.url.removeprefix(f"{blob.archive.url}/"))):
        raise BadInputError(f"{blob.archive.url} no longer holds {blob.url}.", "Run the config again.")
    return str(_folder_of(blob.archive) / str(member.number))


def members_of(archive: Blob) -> dict[str, Member]:
    folder = _folder_of(archive)
    _start_reading(folder.parent)
    if not (index := folder / _INDEX).exists():
        _unpack(archive, folder)
    return _read_index(index)


def _start_reading(cache: Path) -> None:
    with _changing_locks, suppress(OSError):  # A cache that takes no lock is never freed, so it needs none.
        if cache not in _shared_locks:
            cache.mkdir(parents=True, exist_ok=True)
            _shared_locks[cache] = cache.with_suffix(".lock").open("a+b")
            fcntl.flock(_shared_locks[cache], fcntl.LOCK_SH)


def stop_reading_unpacked() -> None:
    """Lets another process free the copies. One that is needed after all is unpacked again."""
    with _changing_locks:
        while _shared_locks:
            _shared_locks.popitem()[1].close()


def free_unpacked() -> None:
    """Deletes every unpacked archive, unless another process is reading some."""
    stop_reading_unpacked()
    cache = _archives_folder(os.environ.get("MILEPOST_CACHE"))
    # It fails where the lock is taken, or nothing was ever unpacked.
    with suppress(OSError), cache.with_suffix(".lock").open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for folder in cache.iterdir():
            _delete(folder)


def _delete(folder: Path) -> None:
    (folder / _INDEX).unlink(missing_ok=True)  # What a kill leaves then never passes for a whole copy.
    shutil.rmtree(folder)


def _folder_of(archive: Blob) -> Path:
    # Without a stamp, nothing says that an earlier copy is still good.
    return _archives_folder(os.environ.get("MILEPOST_CACHE")) / digest_of(
        [archive.url, archive.size, archive.stamp or _THIS_PROCESS]
    )


@lru_cache
def _archives_folder(_setting: str | None) -> Path:
    """Finding the cache reads the table of mounts, which is too slow to do for every member."""
    return cache_folder() / "archives"


@lru_cache(maxsize=4096)
def _read_index(index: Path) -> dict[str, Member]:
    index.parent.touch()
    return {name: Member(*member) for name, member in json.loads(index.read_bytes()).items()}


def _unpack(archive: Blob, folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        for other in folder.parent.iterdir():
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _KEEP_SECONDS:
                    _delete(other)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staged:
            Path(staged, _INDEX).write_text(json.dumps(_write_members(archive, Path(staged))))
            if not (folder / _INDEX).exists():
                shutil.rmtree(folder, ignore_errors=True)
                os.rename(staged, folder)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:  # Another process has unpacked it meanwhile.
            raise _no_room(archive, folder, error) from None


def _no_room(archive: Blob, folder: Path, error: OSError) -> StoreError:
    return StoreError(
        f"{archive.url} cannot be unpacked into {folder.parent}: {error.strerror}.",
        "Free some space, or set MILEPOST_CACHE to a folder with more room.",
    )


def _write_members(archive: Blob, folder: Path) -> dict[str, Member]:
    members: dict[str, Member] = {}
    total = 0
    with open_url(readable_url(archive), archive.options) as raw, decompressed(raw, archive.url) as file:
        is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
        file.seek(0)
        try:
            for number, entry in enumerate(_zip_entries(file, archive.url) if is_zip else _tar_entries(file)):
                require_within_limits(archive, total := total + entry.size, number + 1)
                member = members.get(_plain_name(entry.same_as), Member(None, 0))
                if entry.content:
                    with open(folder / str(number), "wb") as copy:
                        shutil.copyfileobj(entry.content, copy, 1 << 20)
                    member = Member(number, entry.size)
                members[_plain_name(entry.name)] = member  # As on disk, the later of two with one name stays.
        except (zipfile.BadZipFile, tarfile.TarError, *DAMAGE) as error:
            raise damaged_archive(archive.url, error) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _no_room(archive, folder, error) from None
            raise
    return members


def _plain_name(name: str) -> str:
    """Windows may write backslashes, and a name in another encoding has bytes that JSON cannot hold."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/").encode(errors="backslashreplace").decode()


def _zip_entries(file: IO[bytes], url: str) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if stat.S_ISLNK(info.external_attr >> 16):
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
                yield _Entry(info.name, 0, None, same_as=info.linkname if info.islnk() else "")
        # tarfile takes a missing or damaged header for the end, so the real end is checked: zeros and nothing else.
        file.seek(archive.offset)
        blocks = iter(lambda: file.read(1 << 20), b"")
        if {bool(block.strip(b"\0")) for block in blocks} != {False}:
            raise tarfile.ReadError("it does not end where its last readable file does")
