"""The machine that this process runs on: its accelerators, its memory and its cache folder. None of it needs torch.

The usual answers mislead on rented machines and clusters. torch reports a GPU with a broken driver as no GPU, so
accelerators are found from Linux's PCI devices. The system's free memory leaves out a job's cgroup limit, so those are
read too. A home folder on a network is slow and shared, so the cache then goes to a local temporary folder.

By default glibc hands each large tensor back to the kernel, and the next step on a CPU pays to fault it in again. So a
trainer keeps freed memory. The catch is that what one thread has freed is of no use to the others.
"""

import ctypes
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/")

# PCI vendor ids.
_NVIDIA = "0x10de"
_AMD = "0x1002"
_GOOGLE = "0x1ae0"
# Google's other PCI devices, such as its network cards, are not TPUs.
_TPU_DEVICE_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
# The starts of PCI class codes. AMD's list leaves out plain VGA, which is also the graphics built into a CPU.
_DISPLAY_CLASS = "0x03"
_AMD_COMPUTE_CLASSES = ("0x0380", "0x1200")

# Setting either variable to one of these values hides all GPUs.
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_NO_DEVICES = ("", "-1", "NoDevFiles")


class _PciDevice(NamedTuple):
    vendor_id: str
    device_id: str
    class_code: str

    @property
    def is_gpu(self) -> bool:
        if self.vendor_id == _NVIDIA:
            return self.class_code.startswith(_DISPLAY_CLASS)
        return self.vendor_id == _AMD and self.class_code.startswith(_AMD_COMPUTE_CLASSES)


def _pci_devices() -> list[_PciDevice]:
    devices = []
    for folder in ROOT.glob("sys/bus/pci/devices/*"):
        ids = [(folder / name).read_text().strip() for name in ("vendor", "device", "class")]
        devices.append(_PciDevice(*ids))
    return devices


def _has_nvidia_device_file() -> bool:
    return any(ROOT.glob("dev/nvidia[0-9]*"))


def has_gpu_driver() -> bool:
    """Looks for the device file of NVIDIA's driver, of ROCm (`kfd`) or of WSL (`dxg`)."""
    return _has_nvidia_device_file() or (ROOT / "dev/kfd").exists() or (ROOT / "dev/dxg").exists()


def has_gpu() -> bool:
    """Says whether there is a GPU for training that nobody has hidden. The graphics of a CPU do not count."""
    if any(os.environ.get(name) in _NO_DEVICES for name in _VISIBILITY_VARIABLES):
        return False
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return False  # The node's GPUs belong to other jobs.
    return _has_nvidia_device_file() or any(device.is_gpu for device in _pci_devices())


def has_tpu() -> bool:
    return any(device.vendor_id == _GOOGLE and device.device_id in _TPU_DEVICE_IDS for device in _pci_devices())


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


# The parameters of `mallopt`, from <malloc.h>, and glibc's defaults for two of them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_DEFAULT_MMAP_MAX = 65536
_DEFAULT_MMAP_THRESHOLD = 128 << 10

_is_keeping = False


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Makes the process keep what it frees, for its next allocations."""
    global _is_keeping
    glibc = _glibc()
    if glibc:
        _is_keeping = True
        glibc.mallopt(_M_MMAP_MAX, 0)  # Large blocks come from the heap too.
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)  # The heap never shrinks.


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Suspends `keep_freed_memory`. The buffers of a download would stay in their threads' heaps, unused for good."""
    glibc = _glibc() if _is_keeping else None
    if glibc:
        glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        glibc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)
    try:
        yield
    finally:
        if glibc:
            release_freed_memory()
            keep_freed_memory()


def release_freed_memory() -> None:
    """Hands the free memory in every thread's heap back to the kernel."""
    glibc = _glibc()
    if glibc:
        glibc.malloc_trim(0)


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
