"""Chooses the folder in which this machine keeps what it can fetch or make again.

That is `MILEPOST_CACHE`, or else the user's cache folder. On a cluster the home folder is on a network: it is slow, has
a small quota, and every machine would write the same files. There a local temporary folder is used instead, which may
not survive a reboot.
"""

import os
import tempfile
from pathlib import Path

import psutil

# The type of a network file system starts with one of these.
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "afs", "fuse.")


def cache_folder() -> Path:
    configured = os.environ.get("MILEPOST_CACHE")
    if configured:
        return Path(configured)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milepost"
    if _is_on_a_network(user_cache.resolve()):
        return _private_temporary_folder()
    return user_cache


def _is_on_a_network(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # Of two mounts at one place, as an automounter leaves, the later is the one in use.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)


def _private_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"milepost-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # Compiled kernels are run from here, so a folder that another user made first is not safe.
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        return Path(tempfile.mkdtemp(prefix="milepost-"))
    return folder
