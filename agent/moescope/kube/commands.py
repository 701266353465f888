"""Ends a `kubectl exec` command that is about to use up the sidecar's memory.

The kernel would kill every process of the container instead, and the pod would leave its Service for some seconds.
"""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

LIMIT_VARIABLE = "SIDECAR_MEMORY_BYTES"
# The rest is for the volumes in memory, and for what a command allocates between two looks.
_MEMORY_SHARE = 0.75
# Seconds between looks, without and with a command. Python takes longer to start, and to fill the rest.
_IDLE, _BUSY = 0.1, 0.01
_CPU_SHARE = 0.05  # the most that looking may take, where the pod shows all of the node's processes
_ADVICE = "ended this command, since the sidecar is short of memory; run it on your machine, or raise sidecar.memory"
_log = logging.getLogger("moescope.sidecar")


def guard_memory(limit: float, spared: Container[int]) -> float:
    """Takes one look, and returns the seconds until the next. `spared` has the sidecar's own processes."""
    started = time.thread_time()
    sizes = _container_processes()
    commands = {pid: size for pid, size in sizes.items() if pid not in spared}
    if commands and sum(sizes.values()) > _MEMORY_SHARE * limit:
        _end(max(commands, key=commands.__getitem__))
    return max(_BUSY if commands else _IDLE, (time.thread_time() - started) / _CPU_SHARE)


def _container_processes() -> dict[int, int]:
    """The bytes of private memory of each process that has this container's mounts and its variable."""
    mounts, mark = os.readlink("/proc/self/ns/mnt"), f"{LIMIT_VARIABLE}={os.environ[LIMIT_VARIABLE]}".encode()
    sizes = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            process = Path("/proc", name)
            if os.readlink(process / "ns/mnt") == mounts and mark in (process / "environ").read_bytes().split(b"\0"):
                _, resident, shared = map(int, (process / "statm").read_text().split()[:3])
                sizes[int(name)] = (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return sizes


def _end(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGSTOP)  # It grows no further while it is told why.
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
        with suppress(OSError), open(os.open(f"/proc/{pid}/fd/2", flags), "w") as errors:
            print(f"moescope: {_ADVICE}", file=errors)
        os.kill(pid, signal.SIGKILL)
        _log.warning("process %d: %s", pid, _ADVICE)
