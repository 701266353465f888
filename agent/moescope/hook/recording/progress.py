"""Follows every forward pass of a rank, whether or not it owns tokens: which are in progress, and how long each took.

The host runs ahead of a GPU, so a pass that has returned may still hang there. Each pass therefore ends with a queued
copy into pinned memory, which the publishing thread can read without calling CUDA.
"""

from __future__ import annotations

import os
import threading
import time
from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import median_low

import numpy as np
import torch

from moescope.exchange.reports import Pace, Progress
from moescope.hook.recording import host
from moescope.hook.recording.compilers import is_compiling
from moescope.routing.tally import STEP_BUCKETS

_AHEAD = 64  # passes that the host may have queued on the device; engines wait for their tokens long before that
_UNREAD = 8192  # timed passes between two heartbeats
_RECENT = 64  # passes of each size that make its pace
_LONG_SECONDS = 2.0  # A pass that has run this long may be compiling.


@dataclass(slots=True, eq=False)
class Pass:
    """One forward pass."""

    number: int
    tokens: int
    context: int
    checking: bool
    entered: float  # time.monotonic()
    event: torch.cuda.Event | None  # its start by the GPU's own clock
    seconds: float | None = None  # None until the engine's thread has read it from the GPU


class Passes:
    """The engine's threads call it one at a time. `report` is the publishing thread's, and takes no lock."""

    def __init__(self, device: torch.device) -> None:
        self.paused = False
        self._entered = 0
        self._on_host: dict[int, Pass] = {}  # by thread
        self._untimed: deque[tuple[Pass, torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=_AHEAD)
        self._timed: deque[Pass] = deque(maxlen=_UNREAD)
        self._history = _History()
        self._oldest_queued: Pass | None = None
        self._reached = 0.0  # when the device was first seen to have got to that one
        self._compiled_at: float | None = None
        self.move(device)

    def move(self, device: torch.device) -> None:
        self._device = device
        self._queue = _DeviceQueue(device) if device.type == "cuda" else None
        self._hardware = torch.cuda.get_device_name(device) if self._queue else f"{torch.get_num_threads()} CPU threads"

    def current(self) -> Pass | None:
        """The pass that this thread is in."""
        return self._on_host.get(threading.get_ident())

    def enter(self, tokens: int, context: int, checking: bool) -> None:
        self.read_times()
        number = self._entered + 1
        self._on_host[threading.get_ident()] = Pass(number, tokens, context, checking, time.monotonic(), self._event())
        self._entered = number

    def leave(self, *, timed: bool) -> None:
        if (own := self.current()) is None:
            return
        try:
            if timed and own.event is None:
                own.seconds = time.monotonic() - own.entered
                self._timed.append(own)
            elif timed and own.event and (ended := self._event()):
                self._untimed.append((own, own.event, ended))
            if timed and self._queue:
                self._queue.add(own)
        finally:
            del self._on_host[threading.get_ident()]  # Last, so that `report` finds it in one place or the other.

    def read_times(self) -> None:
        """Never on the publishing thread, which cannot know whether a graph is being captured."""
        while self._untimed and self._untimed[0][2].query():
            own, started, ended = self._untimed.popleft()
            own.seconds, own.event = started.elapsed_time(ended) / 1000, None
            self._timed.append(own)

    def report(self, *, closed: bool) -> Progress:
        now, entered = time.monotonic(), self._entered
        while self._timed:
            self._history.add(self._timed.popleft())
        since = {own: own.entered for own in list(self._on_host.values()) if own.number <= entered}
        queued = [own for own in self._queue.waiting() if own.number <= entered] if self._queue else []
        if queued and queued[0] is not self._oldest_queued:  # A device that works through a long queue does not hang.
            self._oldest_queued, self._reached = queued[0], now
        since |= dict.fromkeys(queued, self._reached)
        oldest = min(since, key=since.__getitem__, default=None)
        if oldest and now - since[oldest] > _LONG_SECONDS and is_compiling():
            self._compiled_at = now
        return Progress(
            entered=entered,
            finished=entered - len(since),
            since=since[oldest] if oldest else None,
            tokens=oldest.tokens if oldest else 0,
            compiled_at=self._compiled_at,
            paused=self.paused,
            closed=closed,
            hardware=self._hardware,
            pid=os.getpid(),
            step_buckets=tuple(self._history.buckets),
            step_seconds=self._history.seconds,
            paces=self._history.paces(),
        )

    def _event(self) -> torch.cuda.Event | None:
        if self._queue is None:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


class _DeviceQueue:
    """The passes that the host has left and the device has not. Each has a cell, which the device clears."""

    def __init__(self, device: torch.device) -> None:
        cells, self._waiting = host.buffer(torch.int32, _AHEAD, pinned=True)
        self._cells = cells.unbind()
        self._zero = torch.zeros((), dtype=torch.int32, device=device)
        self._passes: dict[int, Pass] = {}

    def add(self, own: Pass) -> None:
        cell = own.number % _AHEAD
        self._passes[cell], self._waiting[cell] = own, 1
        try:
            with torch.inference_mode():
                self._cells[cell].copy_(self._zero, True)
        except Exception:
            self._waiting[cell] = 0  # The hook's own failure is no stall.
            raise

    def waiting(self) -> list[Pass]:
        """Oldest first."""
        return sorted((self._passes[cell] for cell in np.flatnonzero(self._waiting).tolist()), key=lambda p: p.number)


class _History:
    """The times of finished passes: a histogram of all that served users, and the latest few of each size."""

    def __init__(self) -> None:
        self.buckets = [0] * (len(STEP_BUCKETS) + 1)
        self.seconds = 0.0
        self._recent: dict[int, deque[tuple[int, int, float, float]]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._paces: dict[int, Pace] = {}
        self._changed: set[int] = set()

    def add(self, own: Pass) -> None:
        if own.seconds is None or not own.tokens:  # A pass without tokens only waits for other ranks.
            return
        if not own.checking:
            self.buckets[bisect_left(STEP_BUCKETS, own.seconds)] += 1
            self.seconds += own.seconds
        size = Pace.size_of(own.tokens)
        self._recent[size].append((own.tokens, own.context, own.seconds, own.entered))
        self._changed.add(size)

    def paces(self) -> tuple[Pace, ...]:
        while self._changed:
            size = self._changed.pop()
            tokens, context, seconds, entered = zip(*self._recent[size], strict=True)
            self._paces[size] = Pace(len(tokens), *map(median_low, (tokens, context, seconds, entered)))
        return tuple(self._paces.values())
