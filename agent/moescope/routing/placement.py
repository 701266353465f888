"""Which device holds which expert."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moescope.routing.steps import Array


@dataclass(frozen=True, eq=False)
class Placement:
    """The logical expert in each physical slot, or -1 for an empty one. Devices hold equal runs of slots, in order."""

    slots: Array  # [L, slots]
    devices: int

    @classmethod
    def in_order(cls, layers: int, experts: int, devices: int) -> Placement:
        """No replicas: consecutive experts on each device, and any remainder on the first ones."""
        slots = np.full((devices, -(-experts // devices)), -1)
        for device, held in enumerate(np.array_split(np.arange(experts), devices)):
            slots[device, : len(held)] = held
        return cls(np.tile(slots.ravel(), (layers, 1)), devices)

    @classmethod
    def at_start(cls, layers: int, experts: int, devices: int, slots: int, engine: str | None = None) -> Placement:
        """What an engine starts with in `slots`, a multiple of `devices`, when it is given no plan.

        vLLM and SGLang take the experts in order, and then again from the first. In TensorRT-LLM, which is "trtllm",
        each device starts at its own share of the experts and runs on into the next device's.
        """
        first = np.arange(devices) * (experts if engine == "trtllm" else slots) // devices
        return cls(np.tile((first[:, None] + np.arange(slots // devices)).ravel() % experts, (layers, 1)), devices)

    @cached_property
    def digest(self) -> int:
        """The same for equal slots, within one process."""
        return hash(self.slots.tobytes())

    @cached_property
    def narrow_slots(self) -> Array:
        """In the two bytes that any expert's number fits in, for files that are written often."""
        return self.slots.astype(np.int16)

    def fold(self, slot_counts: Array, experts: int) -> Array:
        """Routes per physical slot as routes per logical expert. [L, slots] -> [L, E]"""
        layers = len(self.slots)
        bins = self.slots + 1 + np.arange(layers)[:, None] * (experts + 1)
        sums = np.bincount(bins.ravel(), slot_counts.ravel(), layers * (experts + 1))
        return sums.reshape(layers, -1)[:, 1:].astype(np.int64)

    def by_device(self, slot_load: Array) -> Array:
        """[..., L, slots] -> [..., L, D]"""
        return np.asarray(slot_load.reshape(*slot_load.shape[:-1], self.devices, -1).sum(axis=-1, dtype=np.float64))

    def device_load(self, counts: Array) -> Array:
        """Routes per device, where an expert's replicas share its routes equally. [..., L, E] -> [..., L, D]"""
        *samples, layers, experts = counts.shape
        per_replica = counts / np.maximum(self.fold(np.ones(self.slots.shape), experts), 1)
        cells = self.slots + np.arange(layers)[:, None] * experts
        per_slot = per_replica.reshape(*samples, layers * experts).take(cells, axis=-1)
        return self.by_device(np.where(self.slots < 0, 0, per_slot))

    def peak(self, samples: Array) -> Array:
        """The routes of each layer's busiest device, summed over samples of the load. [S, L, E] -> [L]"""
        return np.asarray(self.device_load(samples).max(axis=2).sum(axis=0))

    def where(self, layers: Array, other: Placement) -> Placement:
        """This placement in the `layers` [L] that are true, and `other` in the rest."""
        return Placement(np.where(layers[:, None], self.slots, other.slots), self.devices)


def fault_of(slots: Array, shape: tuple[int, ...], experts: int) -> str:
    """Why an engine with a table of that shape cannot hold its experts in these slots, or else nothing."""
    if slots.shape != shape or slots.dtype.kind != "i":
        return f"the placement must have {shape[0]} layers of {shape[1]} slots, as the engine has"
    if not all(np.array_equal(np.unique(row), np.arange(experts)) for row in slots):
        return f"the placement must hold experts 0 to {experts - 1} in each layer, and no others"
    return ""
