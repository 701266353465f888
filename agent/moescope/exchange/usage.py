"""A rank's own CPU and memory. An agent in another container cannot see them."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def own_usage(cgroup: Path = _CGROUP) -> dict[str, float]:
    """Figures of this process and of its container (cgroup v2). One that is unknown or unlimited is left out."""
    usage = {"cpu_seconds": time.process_time()}
    with suppress(OSError):
        usage["resident_bytes"] = int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    for name, file in (("cgroup_bytes", "memory.current"), ("cgroup_limit_bytes", "memory.max")):
        with suppress(OSError, ValueError):
            usage[name] = int((cgroup / file).read_bytes())
    with suppress(OSError, ValueError):
        quota, period = (cgroup / "cpu.max").read_bytes().split()
        usage["cgroup_limit_cores"] = int(quota) / int(period)
    return usage
