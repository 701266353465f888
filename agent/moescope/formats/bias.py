"""A selection bias as JSON, so that one fitted on a domain's traffic can be loaded elsewhere."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from moescope.errors import MoescopeError
from moescope.formats.bounded_json import read_json
from moescope.formats.load import AXES
from moescope.formats.recording import blaming, check_version, writing
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tuning import Tuning

VERSION = 1


def bias_document(model: Model, bias: Array) -> dict[str, Any]:
    """A bias file's content, for a bias [L, E] in logits. It fits every checkpoint with the same routers."""
    facts = {"version": VERSION, "model": model.name, "checkpoint": model.router_fingerprint, "layers": model.layers}
    return facts | {"bias": bias.astype(np.float64).round(5).tolist()}


def bias_from(document: Any, model: Model, *, any_checkpoint: bool = False) -> Array:
    """The document's bias [L, E], if it fits the model."""
    try:
        check_version(document["version"], VERSION)
        layers, bias = tuple(document["layers"]), np.array(document["bias"], np.float64)
    except MoescopeError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError):
        raise MoescopeError("this is not a bias file; make one with `rebalance --save-bias`") from None
    if layers != model.layers:
        raise MoescopeError(f"the bias is for other layers than the model's {len(model.layers)}; fit one on this model")
    Tuning(layers, bias=bias).check(model.experts)
    routers = model.router_fingerprint
    if not any_checkpoint and routers and document.get("checkpoint") not in (None, "", routers, model.fingerprint):
        raise MoescopeError("the bias was fitted on another checkpoint; fit a new one, or load it with --force")
    return bias.astype(np.float32)


def read_bias_file(path: Path) -> Any:
    with blaming(path):
        return read_json(path, {"bias": AXES[:2], "version": (), "model": (), "checkpoint": (), "layers": ()})


def write_bias_file(path: Path, document: dict[str, Any]) -> None:
    with writing(path) as file:
        file.write(json.dumps(document).encode() + b"\n")
