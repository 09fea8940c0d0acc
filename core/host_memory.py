"""How much of the host's memory this process can still take.

Docker, Kubernetes and Slurm limit a job by its cgroup, which the system's own figure leaves out. So this takes the
smallest of that figure and the room in each cgroup above the process. Cached files count as free, since the kernel can
drop them.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By controller, "" in cgroups v2 and "memory" in v1: the file with the limit, and the key in memory.stat for the memory
# that is in use and is not a cache.
_LIMIT_AND_USAGE_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
# An upload's own buffers come on top of a snapshot.
_SPARE_BYTES = 512 << 20


def has_room_for(size: int, available: int) -> bool:
    """Says whether a snapshot of `size` bytes can be held and uploaded within `available` bytes."""
    return size + _SPARE_BYTES <= available


def available_bytes() -> int:
    rooms = [psutil.virtual_memory().available, *_room_in_cgroups()]
    return max(0, min(rooms))


def _room_in_cgroups() -> Iterator[int]:
    """Yields the bytes left in this process's cgroup and in each of its ancestors, for those that have a limit."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _LIMIT_AND_USAGE_NAMES:
            continue
        limit_file, usage_key = _LIMIT_AND_USAGE_NAMES[controller]
        for level in (Path(group), *Path(group).parents):
            folder = _GROUPS / controller / level.relative_to("/")
            # A container sees only some levels, and a level without a limit has the word `max` in place of a number.
            with suppress(OSError, ValueError):
                stats = dict(stat.split() for stat in (folder / "memory.stat").read_text().splitlines())
                limit = int((folder / limit_file).read_text())
                yield limit - int(stats[usage_key])
