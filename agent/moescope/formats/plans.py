"""The placement files of SGLang, vLLM and TensorRT-LLM. The formats are theirs, so they carry no version of ours."""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from moescope.errors import MoescopeError, within
from moescope.formats.recording import MAX_TEXT_BYTES, blaming, read_text, writing
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.topology import MAX_SLOTS

_SGLANG, _TRTLLM = "physical_to_logical_map", "initial_global_assignments"


@dataclass(frozen=True)
class Layout:
    """A placement by the model's own layer numbers."""

    rows: dict[int, Array]  # the logical expert in each slot
    devices: int | None = None  # only vLLM's file says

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


def read_plan(path: Path) -> Layout:
    """A plan in any of the three formats."""
    with blaming(path):
        try:
            if zipfile.is_zipfile(path):
                return _read_vllm(path)
            text = read_text(path)
            document = json.loads(text) if text.lstrip().startswith("{") else yaml.safe_load(text)
        except (MoescopeError, UnicodeDecodeError):
            raise
        except (KeyError, TypeError, ValueError, RecursionError, MemoryError, yaml.YAMLError) as error:
            raise MoescopeError(f"not a readable plan ({' '.join(str(error).split()):.100})") from None
        if isinstance(document, dict) and isinstance(document.get(_SGLANG), list):
            return Layout.of(dict(enumerate(document[_SGLANG])))
        if isinstance(document, dict) and _TRTLLM in document:
            return Layout.of(document[_TRTLLM])
        raise MoescopeError(f"not a plan: it has no {_SGLANG} (SGLang), phys2log (vLLM) or {_TRTLLM} (TensorRT-LLM)")


def _read_vllm(path: Path) -> Layout:
    with np.load(path) as arrays:
        within("bytes of arrays", sum(member.file_size for member in arrays.zip.infolist()), MAX_TEXT_BYTES)
        rows = dict(zip(arrays["layer_ids"].tolist(), arrays["phys2log"].tolist(), strict=True))
        return Layout.of(rows, int(arrays["world_size"]))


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
