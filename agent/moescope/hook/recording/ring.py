"""Carries counts from the engine's device to the publishing thread without either waiting for the other.

The device holds cumulative counts, and each step queues a copy of them into the next slot of a pinned ring. When the
ring is full, the newest slot is overwritten: that merges steps and loses no count. A small step sends its ids instead,
and they are counted when the slot is taken. So it must never get a slot that could be overwritten.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch

from moescope.hook.recording import host
from moescope.hook.recording.arena import Arena
from moescope.hook.recording.counting import count_on_host
from moescope.hook.recording.excerpts import Excerpt
from moescope.hook.recording.progress import Pass
from moescope.routing.placement import Placement
from moescope.routing.steps import MIXED, Array

INPUT_TOKENS = 512  # of a step, at most; a larger step gives an even sample
_RING_BYTES = 16 << 20
_STAMPS = 1 << 16


@dataclass(slots=True, eq=False)
class SlotInfo:
    """What the host knows about a slot."""

    phase: int
    scheduled: int | None
    top_k: int | Array  # or [L], where layers differ
    placement: Placement | None
    cache: Array | None = None  # [4, L] lookups, misses, bytes, seconds
    timed: Pass | None = None  # the pass whose time is the step's
    number: int = 0  # of the pass. Ranks in lockstep count alike.
    ended: float = 0.0  # time.monotonic()
    ids: Array | None = None  # [L, T, k] in the arena, of a step that the device has not counted
    examined: Array | None = None  # [L, R] in the arena; see hook.recording.entropy.examine
    weight: float = 0.0  # of each examined row
    excerpt: Excerpt = field(default_factory=Excerpt)
    arena_used: int = 0
    inputs: int = 0
    passes: int = 1
    stamp: int = 0

    @property
    def seconds(self) -> float | None:
        """NaN if it is not measured, and None until the engine's thread has read it from the GPU."""
        return math.nan if self.timed is None else self.timed.seconds

    def absorb(self, earlier: SlotInfo) -> None:
        self.passes += earlier.passes
        self.phase = self.phase if self.phase == earlier.phase else MIXED
        if self.scheduled is not None and earlier.scheduled is not None:
            self.scheduled += earlier.scheduled
        if self.cache is not None and earlier.cache is not None:
            self.cache = self.cache + earlier.cache
        if self.examined is None:
            self.examined, self.weight = earlier.examined, earlier.weight


@dataclass(frozen=True)
class Slots:
    """Finished slots, on the host."""

    infos: list[SlotInfo]
    counts: Array  # [S, L, columns] of each step
    inputs: Array  # each info's `inputs` token ids, end to end; -1 is padding

    def by_step(self, values: Array, lengths: dict[int, int]) -> Array:
        """values [N, T] of ascending steps, each with a length above 0 -> their sums [S, N]"""
        sums = np.zeros((len(self.infos), len(values)), np.float32)
        starts = [0, *accumulate(lengths.values())][:-1]
        sums[list(lengths)] = np.add.reduceat(values, starts, axis=1, dtype=np.float32).T
        return sums


class Ring:
    """One thread at a time may push, and one may take."""

    def __init__(self, layers: int, columns: int, device: torch.device) -> None:
        self.size = min(256, max(8, _RING_BYTES // (4 * layers * columns)))
        self.device = device
        self.counts = torch.zeros(layers, columns, dtype=torch.int32, device=device)
        self._queued = device.type == "cuda"
        self.arena = Arena(queued=self._queued)
        self._count_slots, self._counts = self._host(torch.int32, layers, columns)
        self._input_slots, self._inputs = self._host(torch.int64, INPUT_TOKENS)
        # A stamp copied after the rest tells that a slot is finished. Querying a CUDA event instead would, from
        # another thread, break a graph capture in progress.
        self._stamp_slots, self._stamps = self._host(torch.int32)
        self._stamp_values = torch.arange(_STAMPS, dtype=torch.int32, device=device) if self._queued else None
        self._infos: dict[int, SlotInfo] = {}
        self._taken: Array = np.zeros((layers, columns), np.int32)
        self._pushes = self._head = self._tail = self._arena_taken = 0

    def __len__(self) -> int:
        return self._head - self._tail

    def send_ids(self, ids: torch.Tensor) -> Array | None:
        """For the next slot's `ids`. None if there is no room, and then the device has to count them."""
        return self.arena.copy(ids, ids.dtype) if self._head - self._tail < self.size - 1 else None

    def push(self, info: SlotInfo, inputs: torch.Tensor | None) -> None:
        """Ends a step. inputs [at most INPUT_TOKENS]."""
        full = self._head - self._tail == self.size
        slot = (self._head - full) % self.size
        if full:
            info.absorb(self._infos[slot])
        if info.ids is None:
            self._count_slots[slot].copy_(self.counts, self._queued)
        if inputs is not None:
            info.inputs = inputs.shape[0]
            if inputs.is_cpu:
                self._inputs[slot, : info.inputs] = inputs.numpy()
            else:
                self._input_slots[slot][: info.inputs].copy_(inputs, self._queued)
        if self._stamp_values is not None:
            self._pushes += 1
            info.stamp = self._pushes % _STAMPS
            self._stamp_slots[slot].copy_(self._stamp_values[info.stamp], True)
        info.arena_used = self.arena.used
        self._infos[slot] = info
        self._head += not full

    def take(self) -> Slots | None:
        """The oldest finished slots that share a placement. Never the newest of a full ring, which may be rewritten.

        Their excerpts hold until the next call.
        """
        self.arena.released = self._arena_taken
        first = self._tail % self.size
        infos: list[SlotInfo] = []
        for slot in range(first, min(first + min(len(self), self.size // 2), self.size)):
            info = self._infos[slot]
            if self._stamps[slot] != info.stamp or (infos and info.placement is not infos[0].placement):
                break
            infos.append(info)
        if not infos:
            return None
        inputs = np.concatenate([self._inputs[slot, : info.inputs] for slot, info in enumerate(infos, first)])
        slots = Slots(infos, self._step_counts(first, infos), inputs)
        self._arena_taken = infos[-1].arena_used
        self._tail += len(infos)
        return slots

    def _step_counts(self, first: int, infos: list[SlotInfo]) -> Array:
        uncounted = {step: info.ids for step, info in enumerate(infos) if info.ids is not None}
        counts = (np.zeros if uncounted else np.empty)((len(infos), *self._taken.shape), np.int32)
        if uncounted:
            count_on_host(counts, uncounted)
        before = self._taken
        for step in range(len(infos)):
            if step not in uncounted:
                # The counters wrap around, and so do these differences.
                np.subtract(self._counts[first + step], before, out=counts[step])
                before = self._counts[first + step]
        self._taken[:] = before
        return counts

    def _host(self, dtype: torch.dtype, *shape: int) -> tuple[tuple[torch.Tensor, ...], Array]:
        slots, values = host.buffer(dtype, self.size, *shape, pinned=self._queued)
        return slots.unbind(), values
