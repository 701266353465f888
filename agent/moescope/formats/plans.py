"""The engines' placement files. The formats are theirs, so they carry no version of ours.

Those of SGLang, vLLM and TensorRT-LLM are written and read. Those in `other_plans` are only read.
"""

from __future__ import annotations

import codecs
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.lib import format as npy

from moescope.errors import MoescopeError, within
from moescope.formats import load, other_plans
from moescope.formats.arrays import Stored
from moescope.formats.bounded_json import Schema, read_json
from moescope.formats.recording import MAX_TEXT_BYTES, SMALL_BYTES, blaming, check_text_size, writing
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.topology import MAX_SLOTS

_SGLANG, _VLLM, _TRTLLM, _LOAD = "physical_to_logical_map", "phys2log", "initial_global_assignments", "logical_count"
_NO_PLAN = (
    f"not a plan: it has no {_SGLANG} (SGLang), {_VLLM} (vLLM), {_TRTLLM} (TensorRT-LLM) "
    f"or {other_plans.ASCEND} (vLLM Ascend)"
)
_DERIVED = (
    "Given a load as --init-expert-location, SGLang derives a placement with its own planner. To start from that, plan "
    "from the live agent, which reports it; or leave out --current"
)
_AXES = (("slots", MAX_SLOTS), ("layers", MAX_LAYERS))
_YAML_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_MAX_YAML_EVENTS = (MAX_LAYERS + 1) * MAX_SLOTS  # This is the largest plan, with room for its keys and settings.
_MAX_YAML_DEPTH = 16  # A plan needs 3, and libyaml's loader overflows the stack on very deep nesting.


@dataclass(frozen=True)
class Layout:
    """A placement by the model's own layer numbers."""

    rows: dict[int, Array]  # the logical expert in each slot
    devices: int | None = None  # where the file says

    @classmethod
    def of(cls, rows: Any, devices: int | None = None) -> Layout:
        """Checks rows that came from outside, as {layer: [expert per slot]}."""
        if not isinstance(rows, dict) or not all(isinstance(row, list) for row in rows.values()):
            raise MoescopeError("a plan needs a list of experts for each layer")
        within("layers", len(rows), MAX_LAYERS)
        slots = within("slots", len(next(iter(rows.values()))), MAX_SLOTS)
        for layer, row in rows.items():
            if type(layer) is not int or not 0 <= layer < MAX_LAYERS:
                raise MoescopeError(f"layer numbers run from 0 to {MAX_LAYERS - 1}, and {layer!r:.20} is none")
            if len(row) != slots or not all(type(expert) is int and -1 <= expert < MAX_EXPERTS for expert in row):
                raise MoescopeError(f"layer {layer} must list {slots} experts, as whole numbers")
        return cls({layer: np.array(row) for layer, row in rows.items()}, devices)

    def placement(self, layers: tuple[int, ...], devices: int) -> Placement:
        if self.devices not in (None, devices):
            raise MoescopeError(f"the current plan is for {self.devices} devices, not {devices}; leave out --current")
        if missing := [layer for layer in layers if layer not in self.rows]:
            raise MoescopeError(f"the current plan lacks layer {missing[0]} of the load; see --dense-layers")
        return Placement(np.stack([self.rows[layer] for layer in layers]), devices)


def read_plan(path: Path, layers: tuple[int, ...]) -> Layout:
    """A plan in any format. One that lists only routed layers, and does not number them, is taken to list `layers`."""
    with blaming(path):
        try:
            with path.open("rb") as file:
                start = file.read(SMALL_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
            if zipfile.is_zipfile(path):
                return _read_vllm(path)
            if start.startswith(npy.MAGIC_PREFIX):
                return _numbered(*other_plans.read_array(path), layers)
            check_text_size(path)
            if start.startswith(b"{") and other_plans.ASCEND.encode() in start:
                return _numbered(*other_plans.read_ascend(path), layers)
            schema: Schema = {_SGLANG: _AXES, _LOAD: load.AXES}
            document = read_json(path, schema) if start.startswith(b"{") else _read_yaml(path)
        except (MoescopeError, UnicodeDecodeError):
            raise
        except (KeyError, RecursionError, TypeError, ValueError, yaml.YAMLError) as error:
            raise MoescopeError(f"not a readable plan ({' '.join(str(error).split()):.100})") from None
        if isinstance(document, dict) and isinstance(document.get(_SGLANG), list):
            return Layout.of(dict(enumerate(document[_SGLANG])))
        if isinstance(document, dict) and _TRTLLM in document:
            return Layout.of(document[_TRTLLM])
        if isinstance(document, dict) and _LOAD in document:
            raise MoescopeError(f"a load, not a plan. {_DERIVED}")
        raise MoescopeError(_NO_PLAN)


def _numbered(rows: list[list[int]], devices: int | None, layers: tuple[int, ...]) -> Layout:
    if len(rows) != len(layers):
        raise MoescopeError(f"it places {len(rows)} routed layers, and the load has {len(layers)}")
    return Layout.of(dict(zip(layers, rows, strict=True)), devices)


def _read_yaml(path: Path) -> Any:
    """Counts the entries of each list and mapping as they stream by, and builds the document only if all fit a plan."""
    with path.open(encoding="utf-8-sig") as file:
        values, rows = [0], [0]  # for each collection that is open, its entries and those that are collections
        is_plan = False
        for seen, event in enumerate(yaml.parse(file, _YAML_LOADER), 1):
            within("values", seen, _MAX_YAML_EVENTS)
            if isinstance(event, yaml.CollectionEndEvent):
                del values[-1], rows[-1]
            elif isinstance(event, yaml.CollectionStartEvent):
                rows[-1] = within("layers", rows[-1] + 1, MAX_LAYERS)
                within("levels of nesting", len(rows), _MAX_YAML_DEPTH)
                values.append(0)
                rows.append(0)
            elif isinstance(event, yaml.NodeEvent):
                values[-1] = within("slots", values[-1] + 1, MAX_SLOTS)
                is_plan |= getattr(event, "value", None) in (_SGLANG, _TRTLLM)
        file.seek(0)
        return yaml.load(file, _YAML_LOADER) if is_plan else None


def _read_vllm(path: Path) -> Layout:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        raise MoescopeError(f"a .pt file. If it holds {_SGLANG}, save that as JSON. {_DERIVED}")
    if f"{_VLLM}.npy" not in names:
        raise MoescopeError(_NO_PLAN)
    table = Stored.at(path, _VLLM)
    for size, (what, limit) in zip(reversed(table.shape), _AXES, strict=True):
        within(what, size, limit)
    layers, devices = (Stored.at(path, name).whole(SMALL_BYTES).tolist() for name in ("layer_ids", "world_size"))
    return Layout.of(dict(zip(layers, table.whole(MAX_TEXT_BYTES).tolist(), strict=True)), int(devices))


def write_plan(path: Path, engine: str, layout: Layout, experts: int, depth: int) -> None:
    """`engine` is "sglang", "vllm" or "trtllm". SGLang wants a row for each of `depth` layers, dense ones too."""
    layers = sorted(layout.rows)
    table = np.stack([layout.rows[layer] for layer in layers])
    with writing(path) as file:
        if engine == "sglang":
            every = np.tile(np.arange(table.shape[1]) % experts, (depth, 1))
            every[layers] = table
            file.write(json.dumps({_SGLANG: every.tolist()}, separators=(",", ":")).encode() + b"\n")
        elif engine == "vllm":
            np.savez(file, phys2log=table, layer_ids=np.array(layers), world_size=np.array(layout.devices))
        else:
            rows = dict(zip(layers, table.tolist(), strict=True))
            document = {"num_slots": table.shape[1], "layer_updates_per_iter": 0, _TRTLLM: rows}
            file.write(yaml.safe_dump(document, default_flow_style=None, sort_keys=False, width=1 << 20).encode())
