"""Cases in which the routers are steered, or must not be."""

import os
from unittest import mock

import numpy as np
import torch
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config
from sglang.srt.runtime_context import get_context

from moescope.exchange.tuning import TuningUpdate
from moescope.routing.tuning import Tuning
from tests.support.sglang_ranks import EXPERTS, REAL, TOP_K, Rank, ranked


def armed(number, data=1, all_to_all=True, shared=1, **options):
    """One of two ranks."""
    with ranked(number, 2, data, all_to_all, **options), mock.patch.dict(os.environ, MOESCOPE_STEERING="1"):
        return Rank(2, shared=shared)


def started(**options):
    ranks = [armed(number, shared=0, **options) for number in range(2)]
    for rank in ranks:
        rank.hook.steering.start(0)
    return ranks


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


def steering_that_fails_in_mid_run_is_undone_and_refused_while_counting_goes_on():
    rank = started()[1]
    with ranked(1, 2, all_to_all=True):
        graph = rank.graph(REAL[:8])
        plain = [weights.clone() for weights in graph(REAL[:8])]
        rank.hook.steering.apply(TuningUpdate("1", Tuning((3,), np.array([0.5]))))
        assert rank.state().reports.steering.actions == ("tau",) and not torch.equal(graph(REAL[:8])[0], plain[0])
        with mock.patch.object(rank.hook.steering._steering, "shape", side_effect=TypeError("odd logits")):
            rank.layers(REAL[:8])
        rank.hook.steering.outgoing()
        assert all(map(torch.equal, rank.step(16, lambda: graph(REAL[:8]), 16), plain))
    reports = (state := rank.state()).reports
    assert not reports.steering.actions and not reports.error and state.totals.tokens.tolist() == [8, 8]
    assert "odd logits" in reports.steering.refusals["tau"] == reports.unavailable["steering"] == reports.steering.error


def steering_is_refused_for_a_kernel_that_routes():
    reports = started(backend="flashinfer_mxfp4")[0].state().reports
    assert "fused kernel" in reports.steering.refusals["tau"] and "dry_run" not in reports.steering.refusals


def attention_groups_without_a_common_broadcast_steer_alone_unless_they_route_each_others_tokens():
    local = {"enable_dp_attention_local_control_broadcast": True, "cuda_graph_config": default_cuda_graph_config()}
    with get_context().override_server_args(device="cpu", **local):
        for rank in started(data=2):
            report = rank.state().reports.steering
            assert report.reads_schedule and "tau" not in report.refusals
        for rank in started(data=2, all_to_all=False):
            assert "same step" in rank.state().reports.steering.refusals["tau"]
