"""Tells glibc's allocator what to do with freed memory. With another C library, these do nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """What threads have freed stays in their own heaps, where the other threads cannot use it."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
