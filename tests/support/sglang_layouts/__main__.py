"""`python -m tests.support.sglang_layouts MODULE.CASE...` prints each case's failure, or "", as JSON."""

import functools
import importlib
import json
import sys
import traceback

import torch
from sglang.srt.layers.moe import topk
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context

from tests.support.sglang_ranks import OLDER, mask_as_on_a_gpu

load_plugins()
if OLDER:
    topk._post_process_topk_ids = functools.partial(mask_as_on_a_gpu, topk._post_process_topk_ids)
failures = {}
for case in sys.argv[1:]:
    module, name = case.split(".")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with get_context().override_server_args(device="cpu", cuda_graph_config=default_cuda_graph_config()):
            getattr(importlib.import_module(f"{__package__}.{module}"), name)()
        failures[case] = ""
    except Exception:
        failures[case] = traceback.format_exc()
    torch.distributed.destroy_process_group()
print(json.dumps(failures))
