"""Runs in the SGLang rig: one process plays each rank in turn, through the real hook registry and the real routers.

Only the model runner, the experts and the CUDA graph are stand-ins.
"""

import contextlib
from types import SimpleNamespace

import numpy as np
import sglang.srt.managers.scheduler  # noqa: F401 (as in a scheduler's process)
import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.model_executor.cuda_graph_buffer_registry import CudaGraphBufferRegistry
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_exec, get_flags, get_parallel
from torch.nn.functional import pad

from moescope.exchange.decoding import decode_state
from moescope.exchange.frames import read_frame
from moescope.hook.engines.sglang import plugin, seams
from moescope.hook.engines.sglang.hook import SglangHook
from moescope.hook.engines.sglang.layers import SglangLayer
from tests.support.graphs import capture

EXPERTS, TOP_K = 8, 2
CONFIG = SimpleNamespace(
    model_path="tiny", hf_text_config=SimpleNamespace(num_experts=8, num_experts_per_tok=2, num_hidden_layers=2)
)
REAL = torch.randn(9000, EXPERTS, generator=torch.Generator().manual_seed(0))
CORRECTION = torch.linspace(-0.2, 0.2, EXPERTS)
OLDER = not hasattr(topk.TopK, "bind_runner_backend")  # than 0.5.23


def route_as_on_a_gpu(hidden_states, gating_output, topk, renormalize):
    """For the older releases, whose router for CPUs knows neither padding nor fused shared experts."""
    scores, ids = gating_output.topk(TOP_K)
    shared = (0, topk - TOP_K)
    return pad(scores.softmax(-1), shared, value=1), pad(ids.int(), shared, value=EXPERTS)


def mask_as_on_a_gpu(finish, *, topk_ids, num_token_non_padded, **known):
    ids, *others = finish(topk_ids=topk_ids, **known)
    if num_token_non_padded is not None:
        ids = ids.masked_fill(torch.arange(len(ids))[:, None] >= num_token_non_padded, -1)
    return ids, *others


def new_router(number, shared=0, draft=False, method=None, top_k=TOP_K, **options):
    """A TopK, made as the models of the installed release make it."""
    if OLDER:
        if not seams.call(seams.ALL_TO_ALL).is_none():
            options["custom_routing_function"] = route_as_on_a_gpu
        return topk.TopK(top_k + shared, layer_id=number, num_fused_shared_experts=shared, **options)
    layout = {"shared_experts": seams.SHARED_LAYOUT.target.value(num_fused_shared_experts=shared)} if shared else {}
    router = topk.TopK(top_k, layer_id=number, is_draft=draft, **layout, **options)
    router.bind_runner_backend(seams.call(seams.BACKEND), routing_method_type=method)
    return router


def new_batch(tokens, mode=ForwardMode.DECODE, **fields):
    required = dict.fromkeys(("req_pool_indices", "seq_lens", "out_cache_loc", "seq_lens_sum"))
    batch = ForwardBatch(forward_mode=mode, batch_size=tokens, input_ids=torch.arange(tokens), rids=["a"], **required)
    vars(batch).update({name: tokens for name in seams.TOKENS.names if hasattr(batch, name)} | fields)
    return batch


def fill(batch, padded):
    """As a graph runner does before a replay."""
    sizes = {"raw_bs": batch.batch_size, "padded_bs": padded, "raw_num_tokens": batch.batch_size}
    registry = CudaGraphBufferRegistry(device=torch.device("cpu"), max_bs=padded, max_num_tokens=padded)
    registry.fill_from(batch, **sizes, padded_num_tokens=padded)


class Rank:
    """Two layers, of which the second sees the first one's logits reversed."""

    def __init__(self, tensor=1, shared=0, method=None, moe=(), absent=(), **options):
        """`options` are the routers', and `moe` holds attributes of their experts."""
        self.routers = [new_router(number, shared, method=method, **options) for number in (3, 4)]
        experts = torch.nn.Module()
        vars(experts).update(
            _num_global_routed=EXPERTS, _num_local_routed=EXPERTS // tensor, num_fused_shared_experts=shared,
            hidden_size=4, intermediate_size_per_partition=4, moe_tp_size=1, quant_method=None,
            moe_runner_config=SimpleNamespace(is_gated=True), routing_method_type=method,
        )  # fmt: skip
        vars(experts).update(moe)
        self.runner = SimpleNamespace(
            device="cpu",
            model=experts,
            model_config=CONFIG,
            forward_pass_id=0,
            startup_weight_load=None,
            eplb_manager=None,
        )
        layers = [SglangLayer(router.layer_id, experts, router, None) for router in self.routers]
        with get_exec().graph.override(enable_torch_compile=True):  # Without it a CPU has no graphs.
            self.hook = plugin._hook = SglangHook(self.runner, layers, dict(absent))

    def layers(self, logits, real=None):
        first, second = self.routers
        return (
            first.forward_native(logits, logits, num_token_non_padded=real).topk_weights,
            second.forward_native(logits, -logits, num_token_non_padded=real).topk_weights,
        )

    def fused(self, logits):
        """Each layer's TopKOutput on a GPU."""
        return [router.forward_cuda(logits, own) for router, own in zip(self.routers, (logits, -logits), strict=True)]

    def step(self, tokens, model, padded=None, batch=None):
        """With `padded`, as a graph runner does it."""

        def forward(runner, batch):
            if padded:
                fill(batch, padded)
            return model()

        batch = batch or new_batch(tokens, ForwardMode.DECODE if tokens else ForwardMode.IDLE)
        return plugin._forward(forward, self.runner, batch)

    def graph(self, *inputs, model=None):
        return capture(model or self.layers, *inputs)

    def state(self):
        return published(self.hook.recorder)


def published(recorder):
    recorder.flush()
    return decode_state(read_frame(recorder.folder.state(recorder.instance)))


@contextlib.contextmanager
def ranked(rank=0, tensor=1, data=1, all_to_all=False, backend="auto", experts=None):
    attention, experts = tensor // data, experts or tensor
    place = {
        "tp_rank": rank, "tp_size": tensor, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1,
        "attn_dp_size": data, "attn_dp_rank": rank // attention, "attn_tp_size": attention,
        "attn_tp_rank": rank % attention, "moe_ep_size": experts, "moe_ep_rank": rank % experts,
        "moe_tp_size": tensor // experts, "moe_tp_rank": 0,
    }  # fmt: skip
    place |= {"num_dp_ranks": data} if hasattr(get_parallel(), "num_dp_ranks") else {}
    get_flags().moe.a2a_backend = MoeA2ABackend.DEEPEP if all_to_all else MoeA2ABackend.NONE
    get_flags().moe.runner_backend = MoeRunnerBackend(backend)
    with get_parallel().override(**place):
        yield


def padded(logits, rows):
    """Padding favours the last two experts."""
    return torch.cat([logits, torch.arange(EXPERTS).float().expand(rows - len(logits), -1)])


def expect(states, logits):
    totals = sum((state.totals for state in states[1:]), states[0].totals)
    errors = [state.reports.error for state in states if state.reports.error]
    assert not errors, errors
    assert not totals.invalid.any()
    counts = [np.bincount(side.topk(TOP_K).indices.flatten(), minlength=EXPERTS) for side in (logits, -logits)]
    np.testing.assert_array_equal(totals.counts, counts)
    np.testing.assert_array_equal(totals.scheduled, len(logits))
    return totals
