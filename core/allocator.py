"""Tells glibc's allocator what to do with freed memory. With another C library, these do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536

_keeping = False


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    global _keeping
    if glibc := _glibc():
        _keeping = True
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Suspends `keep_freed_memory`. The buffers of a download would stay in their threads' heaps, unused for good."""
    if glibc := _keeping and _glibc():
        glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 17)
    try:
        yield
    finally:
        if glibc:
            release_freed_memory()
            keep_freed_memory()


def release_freed_memory() -> None:
    """What threads have freed stays in their own heaps, where the other threads cannot use it."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
