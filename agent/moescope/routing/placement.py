"""Which device holds which expert."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import Array


@dataclass(frozen=True, eq=False)
class Placement:
    """The logical expert in each physical slot, or -1 for an empty one. Devices hold equal runs of slots, in order."""

    slots: Array  # [L, slots]
    devices: int

    @classmethod
    def in_order(cls, layers: int, experts: int, devices: int) -> Placement:
        """What engines start with: consecutive experts on each device, and any remainder on the first ones."""
        slots = np.full((devices, -(-experts // devices)), -1)
        for device, held in enumerate(np.array_split(np.arange(experts), devices)):
            slots[device, : len(held)] = held
        return cls(np.tile(slots.ravel(), (layers, 1)), devices)

    def fold(self, slot_counts: Array, experts: int) -> Array:
        """Routes per physical slot as routes per logical expert. [L, slots] -> [L, E]"""
        layers = len(self.slots)
        bins = self.slots + 1 + np.arange(layers)[:, None] * (experts + 1)
        sums = np.bincount(bins.ravel(), slot_counts.ravel(), layers * (experts + 1))
        return sums.reshape(layers, -1)[:, 1:].astype(np.int64)

    def by_device(self, slot_load: Array) -> Array:
        """[L, slots] -> [L, D]"""
        return np.asarray(slot_load.reshape(len(slot_load), self.devices, -1).sum(axis=2, dtype=np.float64))

    def device_load(self, counts: Array) -> Array:
        """Routes per device, where an expert's replicas share its routes equally. [L, E] -> [L, D]"""
        replicas = self.fold(np.ones(self.slots.shape), counts.shape[1])
        per_slot = np.take_along_axis(counts / np.maximum(replicas, 1), self.slots, axis=1)
        return self.by_device(np.where(self.slots < 0, 0, per_slot))
