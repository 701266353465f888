"""Runs in the SGLang rig: layouts that need GPUs to serve, through the real hook registry and the real routers.

`python sglang_layouts.py CASE...` prints each case's failure, or "", as JSON. One process plays each rank in turn. Only
the model runner, the experts and the CUDA graph are stand-ins.
"""

import contextlib
import json
import os
import sys
import traceback
from types import SimpleNamespace
from unittest import mock

import numpy as np
import sglang.srt.managers.scheduler  # noqa: F401 (as in a scheduler's process)
import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.dp_attention import set_dp_buffer_len
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import MoeA2ABackend
from sglang.srt.model_executor.cuda_graph_buffer_registry import CudaGraphBufferRegistry
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_flags, get_parallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moescope.exchange.decoding import decode_state
from moescope.exchange.frames import read_frame
from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines.sglang import plugin
from moescope.hook.engines.sglang.hook import SglangHook
from moescope.hook.engines.sglang.layers import SglangLayer
from moescope.routing.tuning import Tuning

EXPERTS, TOP_K = 8, 2
CONFIG = SimpleNamespace(
    model_path="tiny", hf_text_config=SimpleNamespace(num_experts=8, num_experts_per_tok=2, num_hidden_layers=2)
)
REAL = torch.randn(9000, EXPERTS, generator=torch.Generator().manual_seed(0))


class Capture(TorchDispatchMode):
    """As a CUDA graph: the same kernels on the same memory, with no Python between them and no value for the host."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        outputs = kernel(*args, **kwargs or {})
        assert all(isinstance(output, torch.Tensor) for output in tree_leaves(outputs)), f"{kernel} synchronises"
        if not kernel.is_view:
            self.kernels.append((kernel, args, kwargs or {}, outputs))
        return outputs

    def replay(self):
        for kernel, args, kwargs, outputs in self.kernels:
            for memory, value in zip(tree_leaves(outputs), tree_leaves(kernel(*args, **kwargs)), strict=True):
                memory.copy_(value)


class Rank:
    """Two layers, of which the second sees the first one's logits reversed."""

    def __init__(self, tensor=1, shared=0):
        layout = SharedExpertsConfig(num_fused_shared_experts=shared)
        self.routers = [topk.TopK(TOP_K, layer_id=n, is_draft=False, shared_experts=layout) for n in (3, 4)]
        experts = torch.nn.Module()
        vars(experts).update(
            _num_global_routed=EXPERTS, _num_local_routed=EXPERTS // tensor, num_fused_shared_experts=shared,
            hidden_size_unpadded=4, intermediate_size_per_partition=4, moe_tp_size=1,
            moe_runner_config=SimpleNamespace(is_gated=True),
        )  # fmt: skip
        self.runner = SimpleNamespace(device="cpu", model=experts, model_config=CONFIG, forward_pass_id=0)
        layers = [SglangLayer(router.layer_id, experts, router, None) for router in self.routers]
        self.hook = plugin._hook = SglangHook(self.runner, layers)

    def layers(self, logits, real=None):
        first, second = self.routers
        return (
            first.forward_native(logits, logits, num_token_non_padded=real).topk_weights,
            second.forward_native(logits, -logits, num_token_non_padded=real).topk_weights,
        )

    def step(self, tokens, model, padded=None):
        """With `padded`, as a graph runner does it."""

        def forward(runner, batch):
            if padded:
                sizes = {"raw_bs": tokens, "padded_bs": padded, "raw_num_tokens": tokens, "padded_num_tokens": padded}
                registry = CudaGraphBufferRegistry(device=torch.device("cpu"), max_bs=padded, max_num_tokens=padded)
                registry.fill_from(batch, **sizes)
            return model()

        mode = ForwardMode.DECODE if tokens else ForwardMode.IDLE
        batch = SimpleNamespace(
            forward_mode=mode, global_num_token_non_padded_cpu=tokens, rids=["a"], input_ids=torch.arange(tokens)
        )
        return plugin._forward(forward, self.runner, batch)

    def graph(self, *inputs):
        inputs = [tensor.clone() for tensor in inputs]
        with Capture() as capture:
            outputs = self.layers(*inputs)

        def replay(*values):
            for tensor, value in zip(inputs, values, strict=True):
                tensor.copy_(value)
            capture.replay()
            return outputs

        return replay

    def state(self):
        return published(self.hook.recorder)


def published(recorder):
    recorder.flush()
    return decode_state(read_frame(recorder.folder.state(recorder.instance)))


@contextlib.contextmanager
def ranked(rank=0, tensor=1, data=1, all_to_all=False):
    attention = tensor // data
    place = {
        "tp_rank": rank, "tp_size": tensor, "pp_rank": 0, "attn_cp_rank": 0, "attn_dp_size": data, "num_dp_ranks": data,
        "attn_dp_rank": rank // attention, "attn_tp_size": attention, "attn_tp_rank": rank % attention,
        "moe_ep_size": tensor, "moe_ep_rank": rank, "moe_tp_size": 1, "moe_tp_rank": 0,
    }  # fmt: skip
    get_flags().moe.a2a_backend = MoeA2ABackend.DEEPEP if all_to_all else MoeA2ABackend.NONE
    with get_parallel().override(**place):
        yield


def padded(logits, rows):
    """Padding favours the last two experts."""
    return torch.cat([logits, torch.arange(EXPERTS).float().expand(rows - len(logits), -1)])


def expect(states, logits):
    totals = sum((state.totals for state in states[1:]), states[0].totals)
    errors = [state.reports.error for state in states if state.reports.error]
    assert not errors, errors
    counts = [np.bincount(side.topk(TOP_K).indices.flatten(), minlength=EXPERTS) for side in (logits, -logits)]
    np.testing.assert_array_equal(totals.counts, counts)
    np.testing.assert_array_equal(totals.scheduled, len(logits))
    return totals


def a_replayed_graph_counts_neither_its_capture_nor_its_padding():
    with ranked():
        rank = Rank()
        graph = rank.graph(padded(REAL[:0], 16))
        for start, stop in ((0, 11), (11, 27), (27, 28)):
            rank.step(stop - start, lambda rows=REAL[start:stop]: graph(padded(rows, 16)), 16)
        totals = expect([rank.state()], REAL[:28])
    entropy = torch.distributions.Categorical(logits=REAL[:11]).entropy().mean()  # The first step is always sampled.
    np.testing.assert_allclose(totals.entropy[0] / totals.entropy_weight[0], entropy, rtol=1e-4)


def compiled_layers_have_no_graph_break():
    with ranked():
        rank = Rank()

        def layers(logits):
            configs = (router.topk_config for router in rank.routers)
            return [topk.select_experts(x, x, c).topk_ids for x, c in zip((logits, -logits), configs, strict=True)]

        rank.layers(REAL[:4])
        compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
        for start, stop in ((0, 11), (11, 40)):
            rank.step(stop - start, lambda rows=REAL[start:stop]: compiled(padded(rows, 32)), 32)
        expect([rank.state()], REAL[:40])


def all_to_all_shards_add_up_without_their_fused_shared_expert():
    states = []
    for number in range(4):  # Two attention groups of two ranks; the second group's last shard is all padding.
        with ranked(number, 4, 2, all_to_all=True):
            rank, batch = Rank(4, shared=1), (REAL[:13], REAL[13:18])[number // 2]
            shard = padded(batch, 16).chunk(2)[number % 2]
            graph = rank.graph(shard * 0, torch.tensor(8))
            real = torch.tensor(len(batch) - 8 * (number % 2)).clamp(0, 8)
            rank.step(len(batch), lambda graph=graph, shard=shard, real=real: graph(shard, real), 16)
            states.append(rank.state())
    totals = expect(states, REAL[:18])
    np.testing.assert_array_equal(totals.device_routes, totals.counts.reshape(2, 4, 2).sum(axis=2))
    home = torch.tensor([0] * 8 + [1] * 5 + [2] * 5)[:, None]
    assert totals.remote[0] == (REAL[:18].topk(TOP_K).indices // 2 != home).sum()


def gathered_batches_count_once_and_an_idle_group_counts_nothing():
    batches, states = (REAL[:5], REAL[:0], REAL[5:12]), []
    for number in range(6):
        with ranked(number, 6, 3), get_parallel().override(moe_ep_size=1, moe_ep_rank=0, moe_tp_size=6):
            rank, own = Rank(), len(batches[number // 2])
            set_dp_buffer_len(24, 8, True, [8] * 3)
            rows = torch.cat([padded(batch, 8) for batch in batches])
            graph = rank.graph(rows * 0)
            rank.step(own, lambda graph=graph, rows=rows: graph(rows), 8)
            set_dp_buffer_len(14, 0, False, [6, 0, 8])
            rows = torch.cat([padded(batch, size) for batch, size in zip(batches, (6, 0, 8), strict=True)])
            rank.step(own, lambda rank=rank, rows=rows: rank.layers(rows))
            states.append(rank.state())
    expect(states, REAL[:12].repeat(2, 1))


def two_microbatches_make_one_step():
    for tensor in (1, 2):
        states = []
        for number in range(tensor):
            with ranked(number, tensor, all_to_all=True):
                rank, size = Rank(tensor), 8 // tensor

                def overlapped(rank=rank, number=number, size=size):
                    for start, stop in ((0, 5), (5, 12)):
                        with forward_context(ForwardContext(None, tbo_parent_token_range=(start, stop))):
                            real = torch.tensor(stop - start - number * size).clamp(0, size)
                            rank.layers(padded(REAL[start:stop], 8).split(size)[number], real)

                rank.step(12, overlapped)
                states.append(rank.state())
        expect(states, REAL[:12])


def a_batch_larger_than_the_buffers_is_counted_whole():
    with ranked():
        rank = Rank()
        graph = rank.graph(REAL[:8])
        rank.step(8992, lambda: rank.layers(REAL[:8992]))
        rank.step(8, lambda: graph(REAL[8992:]), 8)
        expect([rank.state()], REAL)


def a_draft_router_is_ignored_and_a_precomputed_choice_counts():
    with ranked():
        rank = Rank()
        draft = topk.TopK(TOP_K, layer_id=3, is_draft=True)

        def model():
            rank.routers[0].forward_native(REAL[:9], REAL[:9])
            topk.build_precomputed_topk_output(*(-REAL[:9]).topk(TOP_K), rank.routers[1].topk_config, 4)
            draft.forward_native(REAL[9:18], REAL[9:18])
            topk.select_experts(REAL[9:18], REAL[9:18], draft.topk_config, layer_id=None)

        rank.step(9, model)
        assert expect([rank.state()], REAL[:9]).sampled.tolist() == [9, 0]


def a_fused_kernel_stays_in_use_and_shows_in_the_coverage():
    with ranked():
        rank = Rank()
        rank.routers[1].topk_config.output_format = topk.TopKOutputFormat.BYPASSED

        def model():
            rank.routers[0].forward_native(REAL[:9], REAL[:9])
            return rank.routers[1].forward_cuda(REAL[:9], REAL[:9])

        assert isinstance(rank.step(9, model), topk.BypassedTopKOutput)
        rank.state()
        state = rank.state()
    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([9, 0], [9, 9])
    assert state.reports.unseen.layers == (4,) and "--moe-runner-backend" in state.reports.unseen.remedy


def an_error_stops_the_recording_and_not_the_engine():
    with ranked():
        rank = Rank()
        rank.hook._staging.ids = None
        weights = rank.step(9, lambda: rank.layers(REAL[:9]))[0]
        assert torch.allclose(weights.sort().values, REAL[:9].topk(TOP_K).values.softmax(-1).sort().values)
        assert rank.state().reports.error


def armed(number):
    """One of two ranks."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with ranked(number, 2, all_to_all=True), mock.patch.dict(os.environ, MOESCOPE_STEERING="1"):
        return Rank(2, shared=1)


def steering_waits_for_every_rank_and_then_reaches_a_graph_that_was_captured_neutral():
    bias = torch.linspace(-1, 1, EXPERTS)
    steer = TuningUpdate("1", Tuning((3,), np.array([0.5]), bias[None].numpy()))
    alone = armed(0)
    alone.hook.steering.start(0)
    alone.hook.steering.apply(steer)
    assert "every node" in alone.state().reports.steering.error

    with ranked(1, 2, all_to_all=True):
        plain, rank = Rank(2, shared=1).layers(REAL[:16]), armed(1)
        graph = rank.graph(REAL[:16] * 0)
    rank.hook.steering.start(0)
    assert all(map(torch.equal, plain, graph(REAL[:16])))
    rank.hook.steering.apply(steer)
    first, second = graph(REAL[:16])
    weights = (REAL[:16] * 2).gather(1, (REAL[:16] * 2 + bias).topk(TOP_K).indices).softmax(-1)
    assert torch.allclose(first[:, :TOP_K].sort().values, weights.sort().values, atol=1e-5)
    assert torch.equal(first[:, TOP_K:], plain[0][:, TOP_K:]) and torch.equal(second, plain[1])


def an_unknown_version_shows_as_no_coverage():
    plugin.HOOKS["renamed.Away.method"] = None
    plugin._hook, runner = None, SimpleNamespace(model_config=CONFIG)
    assert plugin._initialize(lambda runner: "loaded", runner) == "loaded"
    assert plugin._forward(lambda runner, batch: "ran", runner, SimpleNamespace(input_ids=range(7))) == "ran"
    state = published(plugin._unwatched.recorder)
    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([0, 0], [7, 7])
    assert "renamed.Away.method" in state.reports.unseen.remedy


if __name__ == "__main__":
    load_plugins()
    failures = {}
    for name in sys.argv[1:]:
        try:
            with get_context().override_server_args(device="cpu", cuda_graph_config=default_cuda_graph_config()):
                globals()[name]()
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
