"""The background thread that turns finished slots into step records and publishes them."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from moescope.exchange.checks import write_sketches
from moescope.exchange.folder import Folder
from moescope.exchange.rank import Identity
from moescope.exchange.writer import RankWriter
from moescope.hook.recording.auditor import Auditor
from moescope.hook.recording.checks import CheckLog
from moescope.hook.recording.counting import DROPPED, EXPERTS, ROUTED
from moescope.hook.recording.entropy import NOT_EXAMINED
from moescope.hook.recording.progress import Passes
from moescope.hook.recording.ring import Ring, SlotInfo, Slots
from moescope.routing.steps import Array, Steps
from moescope.routing.variety import Variety

INTERVAL = 1.0  # between heartbeats
# Publishing steps holds the GIL for a millisecond or two, however few they are. So while a slow engine goes on, its
# steps may wait for a later heartbeat, until they have enough tokens to change a verdict.
_WORTHWHILE_TOKENS, _MOST_BEATS = 128, 3

log = logging.getLogger("moescope")


class Publisher:
    def __init__(
        self,
        folder: Folder,
        identity: Identity,
        passes: Passes,
        auditor: Auditor,
        on_error: Callable[[Exception], None],
        *,
        physical: bool,
        drops: bool,
    ) -> None:
        self.writer = RankWriter(folder, identity)
        self.checks = CheckLog(identity.model)
        self.rings: list[Ring] = []  # more than one only if the model moved to another device
        self.on_missed: Callable[[list[int]], None] | None = None  # gets the layers that missed a whole step
        self._folder = folder
        self._model = identity.model
        self._passes = passes
        self._auditor = auditor
        self._on_error = on_error
        self._physical = physical
        self._drops = drops
        self._variety = Variety()
        self._untimed: deque[SlotInfo] = deque(maxlen=64)  # steps that were published before their time was known
        self._taken_at = 0  # the passes' tokens when steps were last published
        self.leaving = self._warned = self._closed = False
        self._busy = threading.Lock()
        self._wake = threading.Event()
        threading.Thread(target=self._run, name="moescope", daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def is_behind(self) -> bool:
        """Whether some step may not be in the folder yet."""
        return any(map(len, self.rings)) or self._busy.locked()

    def leave_parent(self) -> None:
        """In a forked child, which lacks the thread, and any other that was waking it."""
        self._wake = threading.Event()
        self.writer.close()

    def publish(self, *, last: bool = False, steps: bool = True) -> None:
        """Publishes the finished slots, unless their `steps` are to wait, and a heartbeat. Never raises."""
        with self._busy:
            if self._closed:
                return
            try:
                self._add_late_times()
                self._taken_at = self._passes.tokens if steps else self._taken_at
                for ring in self.rings if steps else ():
                    for _ in range(ring.size):  # An engine that never pauses must not hold back the heartbeat.
                        if (slots := ring.take()) is None:
                            break
                        placed = slots.infos[0].placement is not None  # Only then does the agent match ranks' steps.
                        passes = [(info.number, info.ended) for info in slots.infos] if placed else None
                        self.writer.add(*self._records(slots), passes)
            except Exception as error:
                self.rings = []
                self._on_error(error)
            try:
                self.writer.reports.progress = self._passes.report(closed=last)
                self.writer.publish()
                if check := self.checks.take():
                    write_sketches(self._folder, self.writer.instance, *check)
            except Exception as error:
                if not self._warned:
                    self._warned = True
                    log.warning("moescope: cannot write to %s (%s); counting goes on", self._folder.root, error)
            if last:
                self._closed = True
                self.writer.close()
                self._wake.set()

    def _run(self) -> None:
        waited, is_woken = 0, True
        while not self._closed:
            may_wait = not (is_woken or self.leaving) and waited + 1 < _MOST_BEATS and self._more_is_worth_waiting_for()
            waited = waited + 1 if may_wait else 0
            self.publish(last=self.leaving, steps=not may_wait)
            is_woken = self._wake.wait(INTERVAL)
            self._wake.clear()

    def _more_is_worth_waiting_for(self) -> bool:
        """The agent matches the steps of several ranks by their heartbeats, so only an engine's sole rank waits."""
        is_alone = self.writer.identity.ranks == 1
        return is_alone and self._passes.is_in_pass() and self._passes.tokens - self._taken_at < _WORTHWHILE_TOKENS

    def _add_late_times(self) -> None:
        """A step whose counts went ahead of its time gets a second record, which has no tokens."""
        late = [info for info in self._untimed if info.seconds is not None]
        if late:
            for info in late:
                self._untimed.remove(info)
            counts = np.zeros((len(late), len(self._model.layers), self._model.experts), np.int32)
            phase = np.array([info.phase for info in late], np.int8)
            passes, seconds = np.array([info.passes for info in late]), np.array([info.seconds for info in late])
            self.writer.add(Steps(counts, counts.sum(axis=2), phase, passes, seconds))

    def _records(self, slots: Slots) -> tuple[Steps, Array | None]:
        infos = slots.infos
        seconds = [info.seconds for info in infos]  # Read once, since the engine's thread fills them in.
        self._untimed.extend(info for info, known in zip(infos, seconds, strict=True) if known is None)
        top_k = np.empty(slots.counts.shape[:2], np.int32)
        for step, info in enumerate(infos):
            top_k[step] = info.top_k
        tokens = -(-np.einsum("sle->sl", slots.counts[:, :, ROUTED]) // top_k)
        seen = tokens.max(axis=1)
        scheduled = np.array(
            [own if info.scheduled is None else info.scheduled for own, info in zip(seen.tolist(), infos, strict=True)]
        )
        if self.on_missed and (missed := (tokens[scheduled > 0] == 0).any(axis=0)).any():
            self.on_missed(np.compress(missed, self._model.layers).tolist())
        counts, device_routes = slots.counts[:, :, EXPERTS], None
        if (placement := infos[0].placement) is not None:
            if self._physical:
                device_routes = placement.by_device(counts.sum(axis=0))
                counts = np.stack([placement.fold(step, self._model.experts) for step in counts])
            else:
                device_routes = placement.device_load(counts.sum(axis=0))
        weight = np.array([info.weight for info in infos], np.float32)[:, None]
        entropy, sampled, nonfinite = _examined(slots) * (tokens > 0)
        cache: list[Array | None] = [None] * 4
        if any(info.cache is not None for info in infos):
            idle = np.zeros((4, tokens.shape[1]))
            cache = list(np.stack([idle if info.cache is None else info.cache for info in infos], axis=1))
        distinct, inputs = self._distinct(slots, seen)
        steps = Steps(
            counts=counts,
            tokens=tokens,
            phase=np.array([info.phase for info in infos], np.int8),
            passes=np.array([info.passes for info in infos]),
            seconds=np.array(seconds, float),
            scheduled=scheduled,
            distinct=distinct,
            inputs=inputs,
            entropy=entropy * weight,
            entropy_weight=(sampled - nonfinite) * weight,
            sampled=sampled,
            nonfinite=nonfinite,
            dropped=slots.counts[:, :, DROPPED] if self._drops else None,
            cache_lookups=cache[0],
            cache_misses=cache[1],
            cache_bytes=cache[2],
            cache_stall=cache[3],
            **self._auditor.sums(slots),
        )
        return steps, device_routes

    def _distinct(self, slots: Slots, tokens: Array) -> tuple[Array, Array] | tuple[None, None]:
        """Of each step's tokens [S]: those that were the first of their kind, and those whose input was known."""
        real = slots.inputs >= 0
        if not real.any():
            return None, None
        step = np.repeat(np.arange(len(tokens)), [info.inputs for info in slots.infos])[real]
        firsts = np.bincount(step, self._variety.firsts(slots.inputs[real]), len(tokens))
        known = np.bincount(step, minlength=len(tokens))
        return firsts / np.maximum(known, 1) * tokens, tokens * (known > 0)


def _examined(slots: Slots) -> Array:
    """The sum of entropies, the rows examined, and the rows that were not finite. [3, S, L]"""
    steps, layers, _ = slots.counts.shape
    parts = {
        at: info.examined for at, info in enumerate(slots.infos) if info.examined is not None and info.examined.size
    }
    if not parts:
        return np.zeros((3, steps, layers), np.float32)
    rows = np.concatenate(list(parts.values()), axis=1)
    values = np.concatenate([np.where(np.isfinite(rows), rows, 0), rows != NOT_EXAMINED, np.isnan(rows)])
    sums = slots.by_step(values, {at: part.shape[1] for at, part in parts.items()})
    return sums.reshape(steps, 3, layers).transpose(1, 0, 2)
