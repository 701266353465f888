"""Checks the exchange folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from moescope.doctor.diagnosis import Diagnosis
from moescope.exchange.folder import Folder
from moescope.exchange.reader import Reader
from moescope.exchange.writer import STEPS_BYTES


def check_folder(folder: Folder) -> Iterator[Diagnosis]:
    root = folder.root
    try:
        os.listdir(root)
        poll = Reader(folder).poll() if folder.ranks.exists() else None
    except FileNotFoundError:
        remedy = "Give the engine, the agent and this command the same MOESCOPE_DIR; the first two make the folder."
        yield Diagnosis("fault", "folder", f"{root} does not exist", remedy)
        return
    except OSError as error:
        remedy = "Run this command as the folder's owner."
        yield Diagnosis("fault", "folder", f"cannot read {error.filename}: {error.strerror}", remedy)
        return
    running = len({update.state.instance for update in poll.updates} - poll.ended) if poll else 0
    yield Diagnosis("ok", "folder", f"{root}; running ranks that publish to it: {running}")
    for problem in poll.problems if poll else ():
        yield Diagnosis(
            "fault", "folder", problem, "Install the same moescope release beside the engine and the agent."
        )
    for problem in poll.untrusted if poll else ():  # The agent may be another user, and reports its own view.
        yield Diagnosis("note", "folder", problem)
    if os.statvfs(root).f_flag & os.ST_RDONLY:
        yield Diagnosis("fault", "folder", "it is mounted read-only", "Mount it writable, for both sides.")
    elif (free := shutil.disk_usage(root).free) < STEPS_BYTES:
        remedy = f"Allow {STEPS_BYTES >> 20} MiB a rank and 100 MiB besides."
        yield Diagnosis("fault", "folder", f"only {free >> 10} KiB are free", remedy)
    if (kind := _file_system(root)) not in ("tmpfs", "ramfs", None):
        remedy = "Use one under /dev/shm, or an emptyDir with medium: Memory."
        yield Diagnosis("note", "folder", f"it is on {kind}, and every rank writes to it every second", remedy)


def _file_system(path: Path) -> str | None:
    mounts = {Path(mount.mountpoint): str(mount.fstype) for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((mounts[place] for place in (real, *real.parents) if place in mounts), None)
