"""Keeping glibc's freed memory within a stage of a fit, and giving it back between stages."""

import ctypes
import platform
from functools import cache

_TRIM_ABOVE, _PAD_TOP, _MAP_ABOVE, _ARENAS = -1, -2, -3, -8


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Or each block of cells pays for fresh pages. It affects the whole process."""
    if libc := _glibc():
        # Each arena keeps what is freed in it, so there must be few.
        options = {_TRIM_ABOVE: 2**27, _PAD_TOP: 2**26, _MAP_ABOVE: 2**25, _ARENAS: 2}
        for option, value in options.items():
            libc.mallopt(option, value)


def release_freed_memory() -> None:
    """What one stage leaves in the heap would add to the peak of the next."""
    if libc := _glibc():
        libc.malloc_trim(0)
