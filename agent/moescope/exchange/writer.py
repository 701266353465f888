"""A rank's end of the exchange folder."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from moescope.exchange.folder import Folder
from moescope.exchange.frames import write_frame
from moescope.exchange.rank import Batch, Identity, RankState
from moescope.exchange.reports import Reports
from moescope.exchange.usage import own_usage
from moescope.routing.placement import Placement
from moescope.routing.steps import Array, Steps
from moescope.routing.tally import Tally

STEPS_BYTES = 8 << 20  # of recent steps, per live rank
ENDED_BYTES = 64 << 20  # of all ranks that have ended, together
MAX_BATCHES = 128
_USAGE_SECONDS = 5.0


class RankWriter:
    """Keeps a rank's totals in memory, so that a folder that is full, missing or damaged loses none of them."""

    def __init__(self, folder: Folder, identity: Identity, steps_bytes: int = STEPS_BYTES) -> None:
        self.instance = secrets.token_hex(8)
        self.placement: Placement | None = None
        self.reports = Reports()
        self._folder = folder
        self.identity = identity
        self._steps_bytes = steps_bytes
        self._started = time.monotonic()
        self._totals = Tally.zeros(len(identity.model.layers), identity.model.experts)
        self._unwritten: deque[Batch] = deque(maxlen=8)
        self._sizes: deque[int] = deque()  # of the batches in the folder
        self._next_batch = 0
        self._usage_due = 0.0
        self._lock: BinaryIO | None = None

    def add(
        self, steps: Steps, device_routes: Array | None = None, passes: Sequence[tuple[int, float]] | None = None
    ) -> None:
        """Counts the steps. Without `device_routes` [L, D], they follow from `placement`, if there is one.

        `passes` are as in a Batch.
        """
        steps = replace(steps, counts=_narrowed(steps.counts))
        tally = Tally.of(steps, capacity_factor=None)
        if device_routes is None and self.placement is not None:
            device_routes = self.placement.device_load(tally.counts)
        if device_routes is not None:
            tally = tally.on_devices(device_routes, self.identity.home)
        self._totals += tally
        room = self._steps_bytes // 2
        if steps.counts.nbytes > room:
            steps = steps.thinned(max(2, room // (4 * tally.counts.size)))
            steps, passes = replace(steps, counts=_narrowed(steps.counts)), None
        self._unwritten.append(Batch(steps, time.monotonic(), device_routes, passes))

    def publish(self) -> None:
        """Writes the new steps, then the totals and a heartbeat. After an OSError, the next call makes up for it."""
        now = time.monotonic()
        if now >= self._usage_due:
            self._usage_due = now + _USAGE_SECONDS
            self.reports.process = own_usage()
        self._hold_lock()
        try:
            while self._unwritten:
                path = self._folder.steps(self.instance, self._next_batch)
                self._sizes.append(write_frame(path, *self._unwritten.popleft().frame()))
                self._next_batch += 1
                self._trim(self._steps_bytes)
            self._write_state(now)
        except OSError:
            self._trim(0)  # In a full folder, detail makes way for totals.
            self._write_state(now)

    def close(self) -> None:
        """Lets go of the lock. In a forked child this leaves the parent's hold on it."""
        if self._lock is not None:
            self._lock.close()

    def _write_state(self, now: float) -> None:
        batches = (self._next_batch - len(self._sizes), self._next_batch)
        header = self.instance, self.identity, self._started, now, batches, replace(self.reports)
        state = RankState(*header, self.placement, totals=self._totals)
        write_frame(self._folder.state(self.instance), *state.frame())

    def _trim(self, limit: int) -> None:
        while len(self._sizes) > MAX_BATCHES or sum(self._sizes) > limit:
            self._folder.steps(self.instance, self._next_batch - len(self._sizes)).unlink(missing_ok=True)
            self._sizes.popleft()

    def _hold_lock(self) -> None:
        path = self._folder.lock(self.instance)
        if self._lock is not None and os.fstat(self._lock.fileno()).st_nlink:
            return
        self.close()
        self._lock = None
        self._folder.create()
        _prune(self._folder)
        # Locked before it has its name, or the agent could take this rank for ended.
        draft = path.with_suffix(".new")
        lock = draft.open("wb")
        os.fchmod(lock.fileno(), 0o644)
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.replace(path)
        self._lock = lock


def _narrowed(counts: Array) -> Array:
    """The same counts in the smallest type that holds them: most steps fit in a byte per expert."""
    return counts.astype(np.min_scalar_type(int(counts.max())), copy=False)


def _prune(folder: Folder) -> None:
    """Bounds what ended ranks leave behind. Steps go before totals, and old files before new ones."""
    ended = {path.stem for path in folder.ranks.glob("*.lock") if folder.has_ended(path.stem)}
    files = []
    for path in folder.ranks.iterdir():
        if path.name.partition(".")[0] in ended and path.suffix != ".lock":
            with suppress(OSError):
                status = path.lstat()
                files.append((path.suffix == ".state", status.st_mtime, status.st_size, path))
    # A container's /dev/shm is small, and the engine needs it too.
    room = min(ENDED_BYTES, shutil.disk_usage(folder.ranks).total // 8)
    excess = sum(size for _, _, size, _ in files) - room
    for is_state, _, size, path in sorted(files):
        if excess <= 0:
            break
        with suppress(OSError):
            path.unlink()
            excess -= size
            if is_state:
                folder.lock(path.stem).unlink()
