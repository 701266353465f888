"""Tells apart checkpoints with the same routers, by their experts, correction bias and precision.

An engine shards, repacks and moves its experts, so no two ranks hold the same bytes. But each is handed the whole
checkpoint while it loads. So the experts are sampled there, and every rank gets the same digest without asking
another. transformers only stacks those tensors, so its parameters give that digest too.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

# From each end of a matrix. An engine maps its files, and reading more of other ranks' experts would slow its start.
_END_VALUES = 64
_LAYER = re.compile(r"(?P<stack>.*?)\b(?P<layer>\d+)\.(?P<rest>.*)")
_ONE_EXPERT = re.compile(r"\bexperts\.(\d+)\.")
_ALL_EXPERTS = re.compile("expert|moe|mlp|feed_forward|ffn")  # among tensors of three or more dimensions
_TWO_MATRICES = re.compile("gate_up|input_linear|w13")  # the one above the other

_Hashes = dict[str, dict[int, int]]  # by the kind of matrix, and then by expert


class ExpertSample:
    """A hash of both ends of every matrix of every expert. A tensor that comes again takes the earlier one's place."""

    def __init__(self) -> None:
        self._stacks: defaultdict[str, dict[int, _Hashes]] = defaultdict(dict)

    def add(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        """Takes any tensor of a checkpoint, and ignores all but routed experts' matrices.

        `dtype` is what the model keeps its unquantised weights in, whatever its files hold.
        """
        if not (place := _LAYER.match(name)) or not _has_values(tensor):
            return
        kind, first, matrices = place["rest"], 0, tensor.detach()
        if one := _ONE_EXPERT.search(kind):
            kind, first, matrices = kind.replace(one[0], ""), int(one[1]), matrices[None]
        elif not _ALL_EXPERTS.search(kind):
            return
        if matrices.ndim < 3 or not matrices.numel():
            return
        ends = [_ends(part, dtype) for part in (matrices.chunk(2, 1) if _TWO_MATRICES.search(kind) else [matrices])]
        hashes = self._stacks[place["stack"]].setdefault(int(place["layer"]), {}).setdefault(kind, {})
        for expert, parts in enumerate(zip(*ends, strict=True), first):
            hashes[expert] = sum(_hash(expert, part) for part in parts)

    def total(self, layer: int, experts: int) -> int:
        """A sum, which is the same however the matrices are named, stacked and ordered.

        It leaves out a kind of matrix that did not come for all `experts`, since other ranks got other ones.
        """
        served = max(self._stacks.values(), key=len, default={})  # A draft model's layers may count from 0 again.
        return sum(sum(hashes.values()) for hashes in served.get(layer, {}).values() if len(hashes) >= experts)


def correction_digest(bias: Tensor | None) -> str:
    """Of a correction bias, exactly as it is in use. One of zeros is as good as none."""
    if bias is None or not _has_values(bias):
        return ""
    values = bias.detach().to("cpu", torch.float32).numpy()
    return hashlib.sha256(values.tobytes()).hexdigest() if values.any() else ""


def precision_of(dtype: torch.dtype, config: Any, asked: str | None = None) -> str:
    """`config` is the checkpoint's, and `asked` the quantisation that an engine was told to apply.

    The checkpoint's own word comes first, since an engine renames it after the kernel that suits the GPU.
    """
    stated = getattr(config, "quantization_config", None)
    method = stated.get("quant_method") if isinstance(stated, dict) else getattr(stated, "quant_method", None)
    return f"{dtype} {getattr(method, 'value', method) or asked or ''}"


def layer_digest(experts: int, correction: str, precision: str) -> str:
    """One entry of Model.weights, from `ExpertSample.total`, `correction_digest` and `precision_of`."""
    return hashlib.sha256(f"{experts} {correction} {precision}".encode()).hexdigest()[:12]


def _has_values(tensor: object) -> bool:
    """A subclass may be a trace of the loader, or talk to other ranks when it is read."""
    plain = tensor.detach() if isinstance(tensor, nn.Parameter) else tensor
    return type(plain) is Tensor and not plain.is_meta


def _ends(matrices: Tensor, dtype: torch.dtype) -> list[bytes]:
    """[experts, rows, ...] -> each expert's first and last values"""
    ends = [matrices[:, 0].flatten(1)[:, :_END_VALUES], matrices[:, -1].flatten(1)[:, -_END_VALUES:]]
    if matrices.element_size() == 1 or not matrices.is_floating_point():  # Quantised values stay as they are.
        dtype = matrices.dtype
    ends = [each.to(dtype, copy=True, memory_format=torch.contiguous_format) for each in ends]
    return [row.tobytes() for row in torch.cat([each.view(torch.uint8) for each in ends], 1).cpu().numpy()]


def _hash(expert: int, values: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(values, digest_size=8, salt=expert.to_bytes(8)).digest())
