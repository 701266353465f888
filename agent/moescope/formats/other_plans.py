"""Placements that are read but never written. They list the routed layers in order, whatever their numbers.

Each reader returns the expert in each slot of each layer, or -1, and the number of devices if the file says.
"""

from __future__ import annotations

import codecs
from pathlib import Path

import msgspec
import numpy as np

from moescope.errors import MoescopeError, within
from moescope.formats.arrays import Stored
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS
from moescope_rebalance.placement.topology import MAX_SLOTS

ASCEND = "layer_list"
_MAX_VALUES = 1 << 21  # The planner takes up to 2^19 slots over all layers, and a device may have numbers of its own.


class _Device(msgspec.Struct):
    device_expert: list[int]


class _Layer(msgspec.Struct):
    device_list: list[_Device]


class _ExpertMap(msgspec.Struct):
    layer_list: list[_Layer]


def read_ascend(path: Path) -> tuple[list[list[int]], int]:
    """vLLM Ascend's expert map. Like the engine, this goes by the order of layers and devices, not by their ids."""
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    within("values", text.count(b",") + 1, _MAX_VALUES)
    layers = msgspec.json.decode(text, type=_ExpertMap, strict=False).layer_list
    return _padded([[device.device_expert for device in layer.device_list] for layer in layers])


def read_array(path: Path) -> tuple[list[list[int]], int | None]:
    """Omni-Infer's mask [devices, layers, experts], or the table [layers, slots] that DeepSeek's EPLB returns."""
    array = Stored.at(path)
    if len(array.shape) == 2:
        within("layers", array.shape[0], MAX_LAYERS)
        within("slots", array.shape[1], MAX_SLOTS)
        return array.whole().tolist(), None
    wrong = "an array must be experts [layers, slots], or a mask of 0 and 1 [GPUs, layers, experts]"
    if len(array.shape) != 3 or array.dtype.kind not in "biuf":
        raise MoescopeError(f"{wrong}, not {array.dtype} of shape {array.shape}")
    for size, what, limit in zip(
        array.shape, ("GPUs", "layers", "experts"), (MAX_SLOTS, MAX_LAYERS, MAX_EXPERTS), strict=True
    ):
        within(what, size, limit)
    mask = array.whole()
    if ((mask != 0) & (mask != 1)).any():
        raise MoescopeError(f"{wrong}, but this one holds other numbers")
    within("slots", len(mask) * int(np.count_nonzero(mask, axis=2).max()), MAX_SLOTS)
    return _padded([[np.flatnonzero(held).tolist() for held in layer] for layer in mask.swapaxes(0, 1)])


def _padded(layers: list[list[list[int]]]) -> tuple[list[list[int]], int]:
    """From the experts of each device of each layer. A device with fewer than the fullest has empty slots."""
    within("layers", len(layers), MAX_LAYERS)
    devices = within("GPUs", len(layers[0]), MAX_SLOTS)
    if any(len(layer) != devices for layer in layers):
        raise MoescopeError("its layers have different numbers of GPUs")
    size = max(len(held) for layer in layers for held in layer)
    within("slots", devices * size, MAX_SLOTS)
    return [[expert for held in layer for expert in held + [-1] * (size - len(held))] for layer in layers], devices
