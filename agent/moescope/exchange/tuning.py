"""How a tuning travels from the agent to an engine, both ends.

The agent writes a schedule. One process of the engine reads it and decides when a stage ends, because ranks that route
differently corrupt the output. That process hands each worker an update, and each worker answers with a TuningReport.
"""

import hashlib
import math
import os
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

from moescope.exchange.folder import Folder
from moescope.exchange.frames import BadFrame, read_frame, write_frame
from moescope.exchange.users import AGENT_UID, check_only_agent_writes
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.tuning import Tuning

_READ_SECONDS = 0.2


@dataclass(frozen=True)
class DryRun:
    """Candidates to put through the engine's own router on a sample of live logits."""

    id: str
    candidates: tuple[Tuning, ...]  # the weight that each one moves is counted from the first
    rows: int  # tokens to sample
    seconds: float  # after this long, fewer will do


@dataclass(frozen=True)
class Schedule:
    """The tunings from now on, so that a change lapses on time even if the agent has died."""

    id: str  # new with every request, so that a repeat of one that failed is tried again
    stages: tuple[tuple[Tuning, float], ...]  # the first whose deadline on time.monotonic() is ahead is in force
    dry_run: DryRun | None = None


@dataclass(frozen=True)
class TuningUpdate:
    """What every worker is to apply before the same step. It can be pickled."""

    id: str  # of its schedule
    tuning: Tuning
    dry_run: DryRun | None = None
    reroutes: bool = False  # the router is tuned differently than in the last update, so cached KV is out of date
    problem: str = ""  # why the schedule's file is being ignored


def address_of(model: str, engine: str, *shape: int) -> str:
    """The name of an engine's schedule. `shape` keeps apart two models that have the same labels."""
    return hashlib.sha256(ascii((engine, model, *shape)).encode()).hexdigest()[:16]


def write_schedule(path: Path, schedule: Schedule) -> None:
    dry_run = schedule.dry_run
    tunings = [*(tuning for tuning, _ in schedule.stages), *(dry_run.candidates if dry_run else ())]
    packed = [tuning.packed(f"{at}.") for at, tuning in enumerate(tunings)]
    header = {
        "id": schedule.id,
        "issued": time.monotonic(),
        "deadlines": [deadline if math.isfinite(deadline) else None for _, deadline in schedule.stages],
        "tunings": [fields for fields, _ in packed],
        "trial": dry_run and {"id": dry_run.id, "rows": dry_run.rows, "seconds": min(dry_run.seconds, 1e9)},
    }
    write_frame(path, header, {name: values for _, arrays in packed for name, values in arrays.items()})


def read_schedule(path: Path) -> tuple[Schedule, float]:
    """The schedule, and when it was issued. Raises OSError or BadFrame."""
    check_only_agent_writes(path)
    header, arrays = read_frame(path, AGENT_UID)
    try:
        tunings = [Tuning.unpacked(fields, arrays, f"{at}.") for at, fields in enumerate(header["tunings"])]
        deadlines = [math.inf if deadline is None else float(deadline) for deadline in header["deadlines"]]
        for tuning in tunings:
            _ = tuning.digest  # Worked out here, off the engine's thread.
        dry_run = header["trial"] and DryRun(candidates=tuple(tunings[len(deadlines) :]), **header["trial"])
        stages = tuple(zip(tunings, deadlines, strict=False))
        return Schedule(str(header["id"]), stages, dry_run), float(header["issued"])
    except (KeyError, TypeError, ValueError) as error:
        raise BadFrame(f"the agent's schedule is malformed: {error!r}") from None


class ScheduleReader:
    """The engine's end. A thread reads the file, so that `poll` costs one look at the clock."""

    def __init__(self, folder: Folder, address: str, *, since: float | None = None) -> None:
        """`since` is when the engine started, if that was not now."""
        self._path = folder.schedule(address)
        self._started = time.monotonic() if since is None else since
        self._latest = self._polled = (Schedule("", ()), "")  # with the problem, if there is one
        self._due = math.inf
        self._sent = TuningUpdate("", Tuning())
        self._version: object = None
        self._closed = False
        _READERS.add(self)
        self._start()

    def poll(self) -> TuningUpdate | None:
        """Call it before each step. An update is given once; None means that nothing has changed."""
        latest, now = self._latest, time.monotonic()
        if latest is self._polled and now < self._due:
            return None
        schedule, problem = self._polled = latest
        tuning, self._due = next((stage for stage in schedule.stages if now < stage[1]), (Tuning(), math.inf))
        last = self._sent
        if (schedule.id, tuning.digest, problem) == (last.id, last.tuning.digest, last.problem):
            return None
        reroutes = tuning.only(*ROUTER_ACTIONS).digest != last.tuning.only(*ROUTER_ACTIONS).digest
        self._sent = TuningUpdate(schedule.id, tuning, schedule.dry_run, reroutes, problem)
        return self._sent

    def read(self) -> None:
        """Looks at the file now. A missing or bad one leaves the last good schedule, whose stages still run out."""
        try:
            status = self._path.lstat()
            version = (status.st_ino, status.st_ctime_ns, status.st_size)
            if version != self._version:
                self._version = version
                schedule, issued = read_schedule(self._path)
                # An older one was meant for an engine that has gone, perhaps with another checkpoint.
                if self._started <= issued <= time.monotonic():
                    self._latest = (schedule, "")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, BadFrame) as error:
            if self._latest[1] != str(error):
                self._latest = (self._latest[0], str(error))

    def close(self) -> None:
        self._closed = True

    def _start(self) -> None:
        threading.Thread(target=_keep_reading, args=(weakref.ref(self),), name="moescope-tuning", daemon=True).start()


def _keep_reading(reference: weakref.ref[ScheduleReader]) -> None:
    while (reader := reference()) is not None and not reader._closed:
        reader.read()
        del reader
        time.sleep(_READ_SECONDS)


_READERS: weakref.WeakSet[ScheduleReader] = weakref.WeakSet()


def _after_fork() -> None:
    for reader in _READERS:
        reader._start()


os.register_at_fork(after_in_child=_after_fork)
