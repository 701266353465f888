"""The `.pt` that SGLang's expert distribution recorder dumps in `stat` mode."""

from __future__ import annotations

import importlib
import warnings
import zipfile
from pathlib import Path
from typing import Any

from moescope.errors import MoescopeError, within
from moescope.formats import load
from moescope.formats.recording import Hints

MAX_BYTES = 1 << 30
_MAX_PICKLE_BYTES = 16 << 20


def read(path: Path, hints: Hints) -> load.Load:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if within("bytes of tensors", sum(member.file_size for member in members), MAX_BYTES) > path.stat().st_size:
        raise MoescopeError("it claims more bytes than it has, which torch.save never does; dump it again")
    index = sum(member.file_size for member in members if member.filename.endswith(".pkl"))
    within("bytes beside the tensors", index, _MAX_PICKLE_BYTES)
    try:
        # By name, because only this format needs torch and the rest of the package must work without it.
        torch = importlib.import_module("torch")
    except ImportError:
        raise MoescopeError("reading a .pt dump needs torch; run `pip install torch`") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            dump = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        raise MoescopeError("damaged, or a pickle of more than tensors and numbers, which is never loaded") from None
    counts: Any = dump.get("logical_count") if isinstance(dump, dict) else dump
    if not torch.is_tensor(counts) or counts.layout != torch.strided or counts.is_meta or counts.is_quantized:
        raise MoescopeError("it has no tensor logical_count; dump it with --expert-distribution-recorder-mode stat")
    load.check_shape(tuple(counts.shape))
    # A tensor with strides of 0 claims any size with a few bytes.
    within("bytes of counts", counts.numel() * max(counts.element_size(), 4), MAX_BYTES)
    return load.of_counts((counts.float() if counts.dtype == torch.bfloat16 else counts).detach().numpy(), hints)
