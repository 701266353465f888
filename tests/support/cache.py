"""A model with the expert cache, and what the tests read from it."""

import re
from pathlib import Path

import torch

from moescope.hook.cache.experts import ExpertCache
from moescope.hook.engines.transformers.layers import find_layers
from tests.support.models import left_padded

BATCH = left_padded([9, 20])
MIB = 1 << 20


def cached(model, size, maximum=None):
    return ExpertCache(find_layers(model), size, maximum)


def logits(model, batch=BATCH):
    with torch.inference_mode():
        return model(**batch).logits


def resident_bytes():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
