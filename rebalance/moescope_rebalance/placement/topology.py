"""The hardware that a placement is for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.placement import Placement
from moescope.routing.steps import Array

MAX_SLOTS = 8192


@dataclass(frozen=True)
class Topology:
    devices: int
    slots: int  # per layer, over all devices; those beyond the number of experts hold replicas
    nodes: int = 1
    groups: int = 1  # runs of consecutive experts that the router picks among first

    @classmethod
    def of(cls, experts: int, devices: int, slots: int | None = None, nodes: int = 1, groups: int = 1) -> Topology:
        """A topology that can hold `experts`, by default in the fewest slots that the devices can share equally."""
        for name, value in (("devices", devices), ("slots", slots), ("nodes", nodes), ("groups", groups)):
            if value is not None and not 1 <= value <= MAX_SLOTS:
                raise MoescopeError(f"--{name} must be from 1 to {MAX_SLOTS}, not {value}")
        fewest = -(-experts // devices) * devices
        topology = cls(devices, slots or fewest, nodes, groups)
        if topology.slots < experts or topology.slots % devices:
            raise MoescopeError(
                f"--slots must be a multiple of the {devices} devices and hold all {experts} experts: "
                f"use {fewest}, {fewest + devices} or so on, not {slots}"
            )
        if devices % nodes:
            raise MoescopeError(f"--nodes must divide the {devices} devices, and {nodes} does not")
        if experts % groups:
            raise MoescopeError(f"--groups must divide the {experts} experts, and {groups} does not")
        if topology.slots > (most := experts // topology.domains * devices):
            raise MoescopeError(f"{slots} slots would put one expert on a device twice: use --slots {most} or fewer")
        return topology

    @property
    def domains(self) -> int:
        """The nodes, if each can keep whole groups to itself. Otherwise 1, as in the engines: any expert anywhere."""
        return 1 if self.groups % self.nodes else self.nodes

    @property
    def node_shape(self) -> tuple[int, int]:
        """The devices in each of those domains, and the slots on each device."""
        return self.devices // self.domains, self.slots // self.devices

    def allows(self, placement: Placement, experts: int) -> Array:
        """Whether each layer fills every slot, has no expert twice on a device and splits no group. -> [L]"""
        layers = len(placement.slots)
        held = np.sort(placement.slots.reshape(layers, self.devices, -1))
        full = (np.diff(held, prepend=-1) > 0).all(axis=(1, 2))
        groups = np.sort(placement.slots.reshape(layers, self.domains, -1) // (experts // self.groups))
        per_node = np.count_nonzero(np.diff(groups, prepend=-1), axis=2)
        return np.asarray(full & (per_node == self.groups // self.domains).all(axis=1))
