"""Process-wide tuning of glibc's allocator, for the CLI only. With another C library these functions do nothing."""

import ctypes
import platform

# Parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
INT_MAX = 2**31 - 1


def keep_freed_memory() -> None:
    """Stops malloc from returning large blocks to the kernel, which causes page faults in each new large tensor."""
    if _is_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, INT_MAX)


def release_freed_memory() -> None:
    """Returns the heap's free memory to the kernel."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
