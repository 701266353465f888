"""Follows every forward pass of a rank, whether or not it owns tokens: which are in progress, and how long each took.

The host runs ahead of a GPU, so a pass that has returned may still hang there. Each pass therefore ends with a queued
copy into pinned memory, which the publishing thread can read without calling CUDA.
"""

from __future__ import annotations

import math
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

Mark = float | torch.cuda.Event  # a moment by the host's clock, or by the GPU's own


@dataclass(slots=True, eq=False)
class Pass:
    """One forward pass."""

    number: int
    tokens: int
    context: int
    checking: bool
    entered: float  # time.monotonic()
    marks: list[Mark]  # its start, perhaps the start and end of one layer's experts, and its end
    seconds: float | None = None  # None until the engine's thread has read it from the GPU


class Passes:
    """The engine's threads call it one at a time. `report` is the publishing thread's, and takes no lock."""

    def __init__(self, device: torch.device) -> None:
        self.paused = False
        self.tokens = 0  # of all passes that were entered
        self._entered = 0
        self._on_host: dict[int, Pass] = {}  # by thread
        self._untimed: deque[Pass] = deque(maxlen=_AHEAD)
        self._timed: deque[tuple[Pass, float, float | None]] = deque(maxlen=_UNREAD)
        self._buckets, self._seconds = [0] * (len(STEP_BUCKETS) + 1), 0.0
        self._paces, self._expert_paces = _Paces(), _Paces()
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

    def is_in_pass(self) -> bool:
        """Whether any thread, or the device, is in one."""
        return bool(self._on_host or (self._queue and self._queue.waiting()))

    def enter(self, tokens: int, context: int, checking: bool) -> None:
        if self._untimed:
            self.read_times()
        number = self._entered + 1
        self._on_host[threading.get_ident()] = Pass(number, tokens, context, checking, time.monotonic(), [self._mark()])
        self._entered = number
        self.tokens += tokens

    def mark_experts(self) -> None:
        """Call it before and after the experts of one layer."""
        if (own := self.current()) and not (self._queue and torch.cuda.is_current_stream_capturing()):
            own.marks.append(self._mark())

    def leave(self, *, timed: bool) -> None:
        if (own := self.current()) is None:
            return
        try:
            if timed:
                own.marks.append(self._mark())
                self._untimed.append(own)
                if self._queue:
                    self._queue.add(own)
                else:
                    self.read_times()
        finally:
            del self._on_host[threading.get_ident()]  # Last, so that `report` finds it in one place or the other.

    def read_times(self) -> None:
        """Never on the publishing thread, which cannot know whether a graph is being captured."""
        while self._untimed and (isinstance(ended := self._untimed[0].marks[-1], float) or ended.query()):
            own = self._untimed.popleft()
            (started, *experts, _), own.marks = own.marks, []
            own.seconds = _between(started, ended)
            if own.tokens and math.isfinite(own.seconds):  # A pass without tokens only waits for other ranks.
                self._timed.append((own, own.seconds, _between(*experts) if len(experts) == 2 else None))

    def report(self, *, closed: bool) -> Progress:
        now, entered = time.monotonic(), self._entered
        self._sum_times()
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
            step_buckets=tuple(self._buckets),
            step_seconds=self._seconds,
            paces=self._paces.medians(),
            expert_paces=self._expert_paces.medians(),
        )

    def _sum_times(self) -> None:
        while self._timed:
            own, seconds, in_experts = self._timed.popleft()
            self._paces.add(own, seconds)
            if in_experts is not None:
                self._expert_paces.add(own, in_experts)
            if not own.checking:
                self._buckets[bisect_left(STEP_BUCKETS, seconds)] += 1
                self._seconds += seconds

    def _mark(self) -> Mark:
        if self._queue is None:
            return time.perf_counter()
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


class _Paces:
    """The times of the latest few passes of each size."""

    def __init__(self) -> None:
        self._recent: dict[int, deque[tuple[int, int, float, float]]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._paces: dict[int, Pace] = {}
        self._changed: set[int] = set()

    def add(self, own: Pass, seconds: float) -> None:
        size = Pace.size_of(own.tokens)
        self._recent[size].append((own.tokens, own.context, seconds, own.entered))
        self._changed.add(size)

    def medians(self) -> tuple[Pace, ...]:
        while self._changed:
            size = self._changed.pop()
            tokens, context, seconds, entered = zip(*self._recent[size], strict=True)
            self._paces[size] = Pace(len(tokens), *map(median_low, (tokens, context, seconds, entered)))
        return tuple(self._paces.values())


def _between(started: Mark, ended: Mark) -> float:
    """Seconds, or NaN if the model moved to another device in between."""
    if isinstance(started, float) and isinstance(ended, float):
        return ended - started
    if isinstance(started, float) or isinstance(ended, float):
        return math.nan
    return float(started.elapsed_time(ended)) / 1000
