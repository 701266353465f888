"""Keeps glibc's allocator from holding much more memory than the agent uses. Other C libraries are left as they are."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Below this, freed memory is used again, since the kernel takes longer to hand out a page than the agent to fill it.
_REUSED_BYTES = 8 << 20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Call it before threads start. Each would otherwise keep a heap as large as the most that it has ever needed."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED_BYTES)


def release_unused() -> None:
    """Gives back what a check, a backlog or a large answer has left free."""
    if _glibc:
        _glibc.malloc_trim(0)
