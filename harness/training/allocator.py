"""Keeps the memory that a step frees for the next step.

glibc otherwise gives it back to the kernel, and every step pays a page fault for each 4 kB of its activations.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = -1
_LARGEST_HEAP_BLOCK = 32 << 20  # the most that glibc allows; larger blocks still go back


def keep_freed_memory() -> None:
    """For the whole process, and for good. It changes no result, and does nothing under another C library."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _NEVER)
