"""Facts about a model and its devices that every adapter needs."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch

from moescope.exchange.rank import Identity, as_label
from moescope.routing.model import Model

_DIGEST_VALUES = 1 << 16


def router_digest(weights: Iterable[torch.Tensor]) -> str:
    """Identifies one layer's router by an even sample of its weights. Reads the device, so call it at load time."""
    digest = hashlib.sha256()
    for weight in weights:
        if weight.is_meta:
            return ""
        values = weight.detach().flatten()
        # Checkpoints are stored in 16 bits, so one loaded in 32 keeps its digest.
        sample = values[:: values.numel() // _DIGEST_VALUES | 1].to("cpu", torch.bfloat16).contiguous()
        digest.update(sample.view(torch.int16).numpy().tobytes())
    return digest.hexdigest()[:12]


def gpu_uuids(devices: Iterable[torch.device]) -> tuple[str, ...]:
    """NVML's names for the GPUs among `devices`."""
    gpus = {device for device in devices if device.type == "cuda"}
    return tuple(sorted(f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in gpus))


def identify(model: Model, kind: str, devices: Iterable[torch.device], label: str = "", **position: Any) -> Identity:
    """A rank of the engine whose package is named `kind`. `position` holds Identity's `rank`, `ranks` and `home`."""
    version = getattr(sys.modules.get(kind), "__version__", "")
    return Identity(model, kind, label or engine_label(kind), version, gpus=gpu_uuids(devices), **position)


def engine_label(default: str) -> str:
    return as_label(os.environ.get("MOESCOPE_ENGINE") or default)


def model_label(default: str) -> str:
    return as_label(os.environ.get("MOESCOPE_MODEL") or default)
