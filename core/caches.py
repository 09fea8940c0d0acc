"""Where this machine keeps what it can fetch or make again."""

import os
import tempfile
from pathlib import Path

import psutil

_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "afs", "fuse.")


def cache_folder() -> Path:
    """A cluster's home folder is slow, has a small quota, and would have every machine write the same files."""
    if named := os.environ.get("MILEPOST_CACHE"):
        return Path(named)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milepost"
    return _private_temporary_folder() if _is_shared(home.resolve()) else home


def _is_shared(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, as an automounter leaves, the later is the one in use.
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype.startswith(_SHARED)


def _private_temporary_folder() -> Path:
    """Compiled kernels are run from here, so a folder that another user made first will not do."""
    (folder := Path(tempfile.gettempdir(), f"milepost-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
    is_ours = not folder.is_symlink() and folder.stat().st_uid == os.getuid()
    return folder if is_ours else Path(tempfile.mkdtemp(prefix="milepost-"))
