"""The program that polls NVML in the engine's container, for an agent whose own container sees no GPU.

`hook/gpu_reader.py` starts it. It imports only the standard library and the bindings, so that it stays small.
"""

from __future__ import annotations

import fcntl
import json
import os
import sys
import threading
import time
from contextlib import suppress

from moescope.atomic import replacing
from moescope.collectors.nvml.poller import INTERVAL, REPORT_VERSION, Poller
from moescope.exchange.folder import Folder, read_small

_REPORT_SECONDS = 0.5  # Short, since an engine that loses a GPU soon ends, and this process with it.


def _wanted(folder: Folder) -> frozenset[str]:
    try:
        return frozenset(read_small(folder.gpus_wanted).decode(errors="replace").split())
    except OSError:
        return frozenset()


def _end_with_engine(folder: Folder) -> None:
    """The kernel grants this lock once every process of the engine has ended, however it did."""
    try:
        fcntl.flock(os.open(folder.gpu_users, os.O_RDONLY | os.O_NOFOLLOW), fcntl.LOCK_EX)
    finally:
        os._exit(0)  # It waits for no thread, since one may be inside NVML for good.


def main(folder: Folder) -> None:
    threading.Thread(target=_end_with_engine, args=[folder], daemon=True).start()
    poller = Poller(lambda: _wanted(folder), INTERVAL)
    poller.start()
    while True:
        with suppress(OSError), replacing(folder.gpu_readings, 0o644) as file:  # A full folder may have room later.
            file.write(json.dumps({"version": REPORT_VERSION, **vars(poller.report())}, default=vars).encode())
        time.sleep(_REPORT_SECONDS)


if __name__ == "__main__":
    main(Folder.at(sys.argv[1]))
