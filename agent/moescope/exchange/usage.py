"""A rank's own CPU and memory. An agent in another container cannot see them."""

import os
import time
from pathlib import Path

from moescope.exchange.reports import Usage

_CGROUP = Path("/sys/fs/cgroup")


def own_usage(cgroup: Path = _CGROUP) -> Usage:
    """The container's figures need cgroup v2."""
    pages, quota, period = _number(Path("/proc/self/statm"), 1), *(_number(cgroup / "cpu.max", at) for at in (0, 1))
    return Usage(
        time.process_time(),
        pages and pages * os.sysconf("SC_PAGE_SIZE"),
        _number(cgroup / "memory.current"),
        _number(cgroup / "memory.max"),
        quota / period if quota and period else None,
    )


def _number(path: Path, column: int = 0) -> int | None:
    try:
        return int(path.read_bytes().split()[column])
    except (OSError, ValueError, IndexError):  # An unlimited cgroup says "max".
        return None
