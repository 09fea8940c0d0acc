"""Tells glibc's allocator what to do with freed memory.

By default glibc hands each large tensor back to the kernel, and the next step on a CPU pays to fault it in again. So a
trainer keeps freed memory. The catch is that each thread has a heap of its own, and what one has freed is of no use to
the others. With another C library, these functions do nothing.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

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
