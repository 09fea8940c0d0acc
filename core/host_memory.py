"""How much of the host's memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Each version of cgroups has its own folder, and its own names for the limit and for the memory that is no cache.
_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_SPARE_BYTES = 1 << 29


def has_room_for(size: int, available: int) -> bool:
    """An upload's own buffers come on top of a snapshot."""
    return size + _SPARE_BYTES <= available


def available_bytes() -> int:
    """Docker, Kubernetes and Slurm limit a job by its cgroup, which the system's own figure leaves out."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, used = _FILES[controller]
        for folder in (_GROUPS / controller / level.relative_to("/") for level in (Path(group), *Path(group).parents)):
            with suppress(OSError, ValueError):  # A container sees only some levels, and no limit is spelled `max`.
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(figures[used])
