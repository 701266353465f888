"""Cases in which a kernel keeps its choice to itself, and the hook works it out again."""

import dataclasses
from unittest import mock

import numpy as np
import torch
from sglang.srt.layers.dp_attention import set_dp_buffer_len
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import RoutingMethodType
from sglang.srt.models.llama4 import Llama4MoE

from tests.support.sglang_ranks import CORRECTION, EXPERTS, REAL, Rank, expect, padded, ranked


def own_choice(rank, logits):
    """[L, E] by SGLang's own router. A copy of a config has no mark, so the hook does not see this."""
    configs = [dataclasses.replace(router.topk_config, torch_native=True) for router in rank.routers]
    ids = [topk.select_experts(x, x, config).topk_ids for x, config in zip((logits, -logits), configs, strict=True)]
    return [np.bincount(each.flatten(), minlength=EXPERTS) for each in ids]


def recomputed(backend="flashinfer_trtllm", **options):
    """Eager passes and replays of bypassed layers must give SGLang's own choice. Random logits have no ties."""
    with ranked(backend=backend):
        rank = Rank(**options)
        graph = rank.graph(padded(REAL[:0], 64), model=rank.fused)
        outputs = rank.step(300, lambda: rank.fused(REAL[:300]))
        rank.step(50, lambda: graph(padded(REAL[300:350], 64)), 64)
        assert not any(hasattr(output, "topk_ids") for output in outputs)
        expected, state = own_choice(rank, REAL[:350]), rank.state()
    np.testing.assert_array_equal(state.totals.counts, expected)
    assert state.reports.recomputed.layers == (3, 4) and not state.reports.unseen and state.totals.entropy.all()
    return state.totals.counts


def bypassed_softmax_routing_is_recomputed():
    recomputed(method=RoutingMethodType.Renormalize)


def bypassed_sigmoid_routing_is_recomputed_with_its_correction_and_its_groups():
    options = {"method": RoutingMethodType.DeepSeekV3, "use_grouped_topk": True, "correction_bias": CORRECTION}
    ungrouped = recomputed(**options, num_expert_group=1, topk_group=1)
    grouped = recomputed(**options, num_expert_group=4, topk_group=2, top_k=3)
    assert (ungrouped != recomputed(method=RoutingMethodType.Renormalize)).any()
    assert (grouped != recomputed(**options, num_expert_group=1, topk_group=1, top_k=3)).any()


def bypassed_routing_of_gpt_oss_and_llama_4_is_recomputed():
    recomputed("flashinfer_mxfp4")
    with torch.compiler.set_stance("force_eager"):
        own = {"custom_routing_function": Llama4MoE.custom_routing_function, "renormalize": False}
        recomputed(method=RoutingMethodType.Llama4, top_k=1, **own)


def routing_by_triton_kernels_is_recomputed_in_the_releases_that_have_it():
    if hasattr(topk, "TritonKernelTopKOutput"):
        with mock.patch.object(topk, "routing", return_value=[None] * 5, create=True):  # It needs a GPU.
            recomputed("triton_kernel")
    else:
        assert set(topk.TopKOutputFormat.__members__) == {"STANDARD", "BYPASSED", "PACKED"}


def bypassed_layers_compile_and_count_only_their_own_group():
    with ranked(1, 2, 2, backend="flashinfer_mxfp4", experts=1):
        rank = Rank()
        set_dp_buffer_len(32, 16, True, [16, 16])
        compiled = torch.compile(rank.fused, fullgraph=True, dynamic=True, backend="aot_eager")
        rank.step(11, lambda: compiled(torch.cat([REAL[100:116], padded(REAL[:11], 16)])), 16)
        expect([rank.state()], REAL[:11])


def a_bypassed_batch_larger_than_the_buffers_is_sampled():
    with ranked(backend="flashinfer_mxfp4"):
        rank = Rank()
        rank.step(9000, lambda: rank.fused(REAL))
        expected, state = own_choice(rank, REAL), rank.state()
    assert state.totals.tokens.tolist() == [9000, 9000] and state.reports.recomputed.sampled_at
    error = (0.25 * 0.75 / 512) ** 0.5  # of a share of a quarter, in a sample of 512
    np.testing.assert_allclose(state.totals.counts / 9000, np.divide(expected, 9000), atol=4 * error)


def a_bypassed_output_that_is_made_standard_counts_once():
    with ranked(backend="flashinfer_mxfp4"):
        rank = Rank()
        rank.routers[0].topk_config.torch_native = True
        rank.step(9, lambda: rank.fused(REAL[:9])[0].to_standard())
        expect([rank.state()], REAL[:9])


def a_kernel_whose_rule_is_not_known_stays_in_use_and_shows_in_the_coverage():
    with ranked(backend="flashinfer_mxfp4"):
        rank = Rank(correction_bias=CORRECTION)
        assert isinstance(rank.step(9, lambda: rank.fused(REAL[:9]))[0], topk.BypassedTopKOutput)
        rank.state()
        state = rank.state()
    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([0, 0], [9, 9])
    assert state.reports.unseen.layers == (3, 4) and "--moe-runner-backend" in state.reports.unseen.remedy
    assert not state.reports.recomputed
