"""What a change of placement gains and costs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from moescope.routing.measures import balancedness
from moescope.routing.placement import Placement
from moescope.routing.steps import Array

MIN_SAVING = 0.03  # of the busiest device's load
MIN_SAVING_PER_MOVED = 0.1  # copying every slot must save at least this much
MIN_ROUTES = 16  # per expert; fewer come from a prompt or two, whose tokens are too alike to stand for the traffic
STANDARD_ERRORS = 2  # by which a saving on unseen traffic must exceed 0


@dataclass(frozen=True)
class Plan:
    placement: Placement
    replaced: Placement
    before: float  # balancedness of the placement that it replaces, with each sample waiting for its own busiest device
    after: float
    moves: int  # experts that must be copied to a device that lacks them, over all layers
    routes: float  # per expert, in the load
    noise: float  # the saving that chance alone would show with this few routes

    @classmethod
    def of(cls, loads: Array, old: Placement, new: Placement) -> Plan:
        """Compares two placements on the same devices, under `loads` [L, E] or [S, L, E] that `new` was made for."""
        total = loads.reshape(-1, *loads.shape[-2:]).sum(axis=0)
        mean = total.sum(axis=1) / new.devices
        # The largest of D Poisson counts lies about sqrt(2 ln D) deviations above their mean.
        noise = np.sqrt(2 * np.log(new.devices) * mean).sum() / mean.sum()
        before, after = balance(old, loads), balance(new, loads)
        return cls(new, old, before, after, int(copies(old, new).sum()), float(total.mean()), float(noise))

    def on(self, unseen: Array, stand_in: Placement | None = None) -> Plan:
        """The same change, judged by samples [S, L, E] that it was not made for, or that its `stand_in` was not."""
        before, after = (side.device_load(unseen).max(axis=2) for side in (self.replaced, stand_in or self.placement))
        # Here chance favours neither side, so what is left of it is the error of the mean difference.
        noise = STANDARD_ERRORS * np.sqrt(before.size) * (before - after).std() / before.sum()
        even = float(unseen.sum()) / self.placement.devices
        return replace(self, before=even / float(before.sum()), after=even / float(after.sum()), noise=float(noise))

    @property
    def gain(self) -> float:
        """The rise in balancedness."""
        return self.after - self.before

    @property
    def saving(self) -> float:
        """The share of the busiest devices' load that the plan takes off them. Each layer waits for its busiest."""
        return 1 - self.before / self.after

    @property
    def moved(self) -> float:
        """The share of slots that need a copy."""
        return self.moves / self.placement.slots.size

    @property
    def objection(self) -> str | None:
        """Why the change is not worth making, or None if it is."""
        if not self.moves:
            return "the placement already suits this load"
        if self.saving < MIN_SAVING:
            return f"it takes less than {MIN_SAVING:.0%} off the busiest devices"
        if self.saving < MIN_SAVING_PER_MOVED * self.moved:
            return f"it copies {self.moved:.0%} of the slots to take {self.saving:.1%} off the busiest devices"
        if self.saving < self.noise or self.routes < MIN_ROUTES:
            return f"{self.routes:,.0f} routes an expert are too few to tell this from chance; measure more traffic"
        return None

    @property
    def worthwhile(self) -> bool:
        return self.objection is None


def balance(placement: Placement, loads: Array) -> float:
    """The balancedness under one load [L, E], or over samples [S, L, E] that each have their own busiest devices."""
    return balancedness(placement.device_load(loads).reshape(-1, placement.devices))


def copies(old: Placement, new: Placement) -> Array:
    """Whether each new slot holds an expert that its device lacks in `old`. -> [L, slots]"""
    layers = len(new.slots)
    was, now = (side.slots.reshape(layers, new.devices, -1) for side in (old, new))
    held = np.zeros((layers, new.devices, max(was.max(), now.max()) + 2), bool)  # the last column is for empty slots
    np.put_along_axis(held, was, True, axis=2)
    return np.asarray(~np.take_along_axis(held, now, axis=2) & (now >= 0)).reshape(layers, -1)
