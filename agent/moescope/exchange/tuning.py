"""The agent's orders to an engine, both ends.

One process of the engine reads them and decides when they expire, because ranks that route differently corrupt the
output. Its workers answer in their own state, under the topics "steering" and "forecast".
"""

from __future__ import annotations

import hashlib
import math
import os
import stat
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moescope.exchange.folder import Folder
from moescope.exchange.frames import BadFrame, read_frame, write_frame
from moescope.routing.steps import Array
from moescope.routing.tuning import ROUTER_ACTIONS, Tuning

_READ_SECONDS = 0.2


@dataclass(frozen=True)
class DryRun:
    """A dry run: candidates to put through the engine's own router on a sample of live logits."""

    id: str
    candidates: tuple[Tuning, ...]  # the weight that each one moves is counted from the first
    rows: int  # tokens to sample
    seconds: float  # after this long, fewer will do


@dataclass(frozen=True)
class Schedule:
    id: str  # new with every request, so that a repeat of one that failed is tried again
    stages: tuple[tuple[Tuning, float], ...]  # the first whose deadline on time.monotonic() is ahead is in force
    trial: DryRun | None = None


@dataclass(frozen=True)
class TuningUpdate:
    """What every worker is to apply before the same step. It can be pickled."""

    id: str
    tuning: Tuning
    trial: DryRun | None = None
    reroutes: bool = False  # the router's settings differ from the last update's, so cached KV is out of date
    problem: str = ""  # why the agent's orders are being ignored


@dataclass(frozen=True)
class TuningReport:
    """What a rank reports under the topic "steering"."""

    orders: str  # the id of the last update
    digest: str  # of the settings in force
    actions: tuple[str, ...]  # those of them that are not neutral
    step: int | None  # the first that ran under that update, where the engine numbers them
    error: str  # why that update left the settings as they were
    problem: str  # as in the update
    refusals: dict[str, str]  # why this rank cannot do an action, or a "dry_run"

    @classmethod
    def of(cls, report: Any) -> TuningReport | None:
        """None for a rank that takes no orders, or whose report makes no sense."""
        try:
            return cls(**report | {"actions": tuple(report["actions"]), "refusals": dict(report["refusals"])})
        except (KeyError, TypeError, ValueError):
            return None


def schedule_path(folder: Folder, engine: str, model: str) -> Path:
    key = hashlib.sha256(ascii((engine, model)).encode()).hexdigest()[:16]
    return folder.agent / f"{key}.orders"


def write_schedule(path: Path, orders: Schedule) -> None:
    trial = orders.trial
    tunings = [*(tuning for tuning, _ in orders.stages), *(trial.candidates if trial else ())]
    packed = [tuning.packed(f"{at}.") for at, tuning in enumerate(tunings)]
    header = {
        "id": orders.id,
        "issued": time.monotonic(),
        "deadlines": [deadline if math.isfinite(deadline) else None for _, deadline in orders.stages],
        "tunings": [fields for fields, _ in packed],
        "trial": trial and {"id": trial.id, "rows": trial.rows, "seconds": min(trial.seconds, 1e9)},
    }
    arrays: dict[str, Array] = {name: values for _, named in packed for name, values in named.items()}
    write_frame(path, header, arrays)


def read_schedule(path: Path) -> tuple[Schedule, float]:
    """The orders, and when they were issued. Raises OSError or BadFrame."""
    _check_owner(path)
    header, arrays = read_frame(path)
    try:
        tunings = [Tuning.unpacked(fields, arrays, f"{at}.") for at, fields in enumerate(header["tunings"])]
        deadlines = [math.inf if deadline is None else float(deadline) for deadline in header["deadlines"]]
        for tuning in tunings:
            _ = tuning.digest  # Worked out here, off the engine's thread.
        trial = header["trial"] and DryRun(candidates=tuple(tunings[len(deadlines) :]), **header["trial"])
        return Schedule(str(header["id"]), tuple(zip(tunings, deadlines, strict=False)), trial), float(header["issued"])
    except (KeyError, TypeError, ValueError) as error:
        raise BadFrame(f"the agent's orders are malformed: {error!r}") from None


def _check_owner(path: Path) -> None:
    """The agent's user is MOESCOPE_AGENT_UID, or else the one who made its folder. No other may be able to write."""
    parent, file = path.parent.lstat(), path.lstat()
    owner = os.environ.get("MOESCOPE_AGENT_UID") or str(parent.st_uid)
    if not stat.S_ISDIR(parent.st_mode) or {str(parent.st_uid), str(file.st_uid)} != {owner}:
        raise PermissionError(f"{path.parent} is not a folder of the agent's user ({owner}) alone")
    if (parent.st_mode | file.st_mode) & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path.parent}; run chmod -R go-w on it")


class ScheduleReader:
    """The scheduler's end. A thread reads the file, so that `poll` costs one look at the clock."""

    def __init__(self, folder: Folder, engine: str, model: str, *, since: float | None = None) -> None:
        """`engine` and `model` are the labels in the workers' Identity. `since` is the engine's start, if not now."""
        self._path = schedule_path(folder, engine, model)
        self._started = time.monotonic() if since is None else since
        self._latest = self._polled = (Schedule("", ()), "")  # with the problem, if there is one
        self._due = math.inf
        self._sent = TuningUpdate("", Tuning())
        self._version: object = None
        self._closed = False
        _INBOXES.add(self)
        self._start()

    def poll(self) -> TuningUpdate | None:
        """Call it before each step. A update is given once; None means that nothing has changed."""
        latest, now = self._latest, time.monotonic()
        if latest is self._polled and now < self._due:
            return None
        orders, problem = self._polled = latest
        tuning, self._due = next((stage for stage in orders.stages if now < stage[1]), (Tuning(), math.inf))
        last = self._sent
        if (orders.id, tuning.digest, problem) == (last.id, last.tuning.digest, last.problem):
            return None
        reroutes = tuning.only(*ROUTER_ACTIONS).digest != last.tuning.only(*ROUTER_ACTIONS).digest
        self._sent = TuningUpdate(orders.id, tuning, orders.trial, reroutes, problem)
        return self._sent

    def close(self) -> None:
        self._closed = True

    def _start(self) -> None:
        threading.Thread(target=_keep_reading, args=(weakref.ref(self),), name="moescope-orders", daemon=True).start()

    def _read(self) -> None:
        """Missing or bad orders leave the last good ones, whose leases still run out."""
        try:
            status = self._path.lstat()
            version = (status.st_ino, status.st_ctime_ns)
            if version != self._version:
                self._version = version
                orders, issued = read_schedule(self._path)
                # Older orders were meant for an engine that has gone, perhaps with another checkpoint.
                if self._started <= issued <= time.monotonic():
                    self._latest = (orders, "")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, BadFrame) as error:
            if self._latest[1] != str(error):
                self._latest = (self._latest[0], str(error))


def _keep_reading(reference: weakref.ref[ScheduleReader]) -> None:
    while (inbox := reference()) is not None and not inbox._closed:
        inbox._read()
        del inbox
        time.sleep(_READ_SECONDS)


_INBOXES: weakref.WeakSet[ScheduleReader] = weakref.WeakSet()


def _after_fork() -> None:
    for inbox in _INBOXES:
        inbox._start()


os.register_at_fork(after_in_child=_after_fork)
