"""Starts the process that reads NVML in the engine's container, which unlike the agent's always sees the GPUs.

NVML can hang or crash, so the engine never calls it for us and never waits for that process. Two locks do the rest:
the reader holds one, so that there is only one reader, and the engine's processes share the other, so that the reader
can tell when the last of them has ended.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from moescope.exchange.folder import READ_GPUS, Folder
from moescope.hook.engines import warn_on_error

_PACKAGE = Path(__file__).parents[1]
# Where the init step puts its own copy of the NVML bindings, out of the engine's sight.
_BINDINGS = _PACKAGE / "bindings"
# Without `site` it runs none of the engine's start-up code, which may import torch.
_ARGUMENTS = ("-S", "-P", "-B", "-m", "moescope.collectors.nvml.reader")

_started: dict[Folder, subprocess.Popen[bytes] | None] = {}  # A Popen that is dropped while it runs warns.


def start_gpu_reader(folder: Folder) -> None:
    """Does nothing unless MOESCOPE_READ_GPUS is 1. It never raises, and any number of processes may call it."""
    if os.environ.get(READ_GPUS) == "1" and folder not in _started:
        _started[folder] = None
        with warn_on_error("cannot start the GPU reader, so there are no GPU metrics"):
            _started[folder] = _start(folder)


def _start(folder: Folder) -> subprocess.Popen[bytes] | None:
    folder.create()
    fcntl.flock(_open(folder.gpu_users), fcntl.LOCK_SH | fcntl.LOCK_NB)  # It stays open, and so locked, for good.
    lock = _open(folder.gpu_reader)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path = os.pathsep.join([str(_PACKAGE.parent), str(_BINDINGS), *(str(entry) for entry in sys.path if entry)])
        return subprocess.Popen(
            [sys.executable, *_ARGUMENTS, folder.root],
            env=os.environ | {"PYTHONPATH": path},
            pass_fds=[lock],
            # Whoever reads the engine's output to its end must not wait for this process, nor Ctrl-C reach it.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except BlockingIOError:
        return None
    finally:
        os.close(lock)


def _open(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
