"""Recent steps' times beside the load of their busiest GPUs, for the fit of what imbalance costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moescope.exchange.rank import Batch, RankState
from moescope.routing.imbalance import ImbalanceCost, excess_of, fit_cost
from moescope.routing.placement import Placement
from moescope.routing.steps import MIXED, Array

_KEPT_STEPS = 4096
_SLOTS_PER_STEP = 2048  # Larger models are examined only at a sample of steps: one in nine at 58 x 288.
# Each step needs every rank's share. So that most of many ranks' large files can stay unread, the sample is then taken
# so many times as densely, in that share of the time.
_DENSER = 4
_LISTENING_SECONDS = 4.0
_OPEN_COUNTS = 1 << 19  # of the steps that wait for other ranks' shares: 2 MiB, or 35 steps of 58 x 256
_LAG_SECONDS = 0.25  # A rank whose heartbeat is this much later than a step has published its share of it.
_DOUBT_SECONDS = 1.5  # a heartbeat's interval and a half
_CHUNK = 4  # steps whose load is worked out at once, to bound the memory


@dataclass
class _Step:
    """The sum of the ranks' shares of one forward pass."""

    counts: Array  # [L, E]
    phase: int
    seconds: float
    ended: float


class TimedSteps:
    def __init__(self) -> None:
        self.listening = False  # it needs the batches that are read next
        self._denser = 1
        self._began: float | None = None  # the first time that it listened
        self._unread_until = -np.inf  # Steps up to then may have a share in a batch that it did not get.
        self._rows = np.empty((0, 5))  # the end, phase, routes, excess and seconds of each step
        self._open: dict[int, _Step] = {}  # by their number
        self._open_after = 0  # Steps up to this number may have lost a share, so none is opened any more.
        self._placement: Placement | None = None
        self._doubted_until = -np.inf
        self._fitted: tuple[tuple[float, int], ImbalanceCost | None] | None = None  # with the rows that it is for

    def listen(self, now: float, ranks: Sequence[RankState], window: float) -> None:
        """Call it before each read's batches, with the ranks' states from that read."""
        slots = max((rank.placement.slots.size for rank in ranks if rank.placement), default=0)
        by_turns = len(ranks) > 1 and slots >= _DENSER * _SLOTS_PER_STEP and window >= 2 * _DENSER * _LISTENING_SECONDS
        self._denser, self._began = _DENSER if by_turns else 1, now if self._began is None else self._began
        self.listening = slots > 0 and (now - self._began) // _LISTENING_SECONDS % self._denser == 0
        if slots and not self.listening:
            self._open, self._unread_until = {}, now + _LAG_SECONDS

    def feed(self, state: RankState, batch: Batch) -> None:
        steps, placement, last = batch.steps, state.placement, self._placement
        if (
            not self.listening
            or placement is None
            or placement.devices < 2
            or steps.seconds is None
            or not steps.tokens.any()
        ):
            return
        self._placement = placement
        moved = last is not None and last is not placement and not np.array_equal(last.slots, placement.slots)
        if moved or batch.passes is None or (steps.passes != 1).any():
            self._doubt(batch.beat)
            return
        stride = -(-placement.slots.size // (_SLOTS_PER_STEP * self._denser))
        for at, (number, ended) in enumerate(batch.passes):
            if ended <= self._unread_until:
                self._open_after = max(self._open_after, number)
                self._open.pop(number, None)
            elif number % stride == 0 and ended > self._doubted_until:
                self._add(number, _Step(steps.counts[at], int(steps.phase[at]), float(steps.seconds[at]), ended))

    def settle(self, ranks: Sequence[RankState]) -> None:
        """Takes in the steps of which every rank has published its share, or has had none."""
        if not self._open or self._placement is None:
            return
        if len({rank.identity.lockstep for rank in ranks}) != 1:  # Replicas' steps have nothing to do with each other.
            self._open.clear()
            return
        heard = min(rank.beat for rank in ranks) - _LAG_SECONDS
        whole = sorted(number for number, step in self._open.items() if step.ended < heard)
        self._open_after = max([self._open_after, *whole])
        timed = [step for step in map(self._open.pop, whole) if step.seconds > 0 and step.counts.any()]
        for start in range(0, len(timed), _CHUNK):
            steps = timed[start : start + _CHUNK]
            load = self._placement.device_load(np.stack([step.counts for step in steps]))
            ended, phase, seconds = zip(*((step.ended, step.phase, step.seconds) for step in steps), strict=True)
            rows = np.column_stack([ended, phase, load.sum(axis=(1, 2)), excess_of(load), seconds])
            self._rows = np.concatenate([self._rows, rows])[-_KEPT_STEPS:]

    def cost(self, since: float) -> ImbalanceCost | None:
        """The fit is over all steps that are kept, and the lost share over those since then."""
        ended, phase, routes, excess, seconds = self._rows.T
        if not (recent := ended >= since).any():
            return None
        key = float(ended[-1]), int(recent.sum())
        if self._fitted is None or self._fitted[0] != key:
            self._fitted = key, fit_cost(phase, routes, excess, seconds, recent)
        return self._fitted[1]

    def _add(self, number: int, share: _Step) -> None:
        if (step := self._open.get(number)) is None:
            if len(self._open) * share.counts.size >= _OPEN_COUNTS:
                self._open_after = max(self._open_after, number)
            elif number > self._open_after:
                share.counts = share.counts.astype(np.int32)
                self._open[number] = share
        elif abs(share.ended - step.ended) > (seconds := _longer(step.seconds, share.seconds)) / 2:
            self._doubt(max(share.ended, step.ended))  # These ranks do not number their steps alike.
        else:
            np.add(step.counts, share.counts, out=step.counts, casting="unsafe")
            step.phase = step.phase if step.phase == share.phase else MIXED
            step.seconds = seconds

    def _doubt(self, moment: float) -> None:
        """Leaves out the steps around it, which may lack a share or have run under another placement."""
        self._open, self._open_after = {}, 0
        self._doubted_until = max(self._doubted_until, moment + _DOUBT_SECONDS)


def _longer(one: float, other: float) -> float:
    """Only one rank of a scheduler times a step, and the others give NaN."""
    return other if math.isnan(one) or other > one else one
