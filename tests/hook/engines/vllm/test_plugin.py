"""What the plugin does with each kind of layer."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines.sharded import gate_digest
from moescope.hook.recording import entropy
from moescope.routing.tuning import Tuning
from tests.support import vllm_cluster
from tests.support.agent import eventually
from tests.support.models import published
from tests.support.vllm_cluster import LAYERS, Cluster, Router, Worker

ALONE = ((5,), (1,), (9,))


def test_without_the_variable_nothing_is_touched(serve, folder, monkeypatch):
    monkeypatch.delenv("MOESCOPE_DIR")
    worker = Worker(Cluster(ALONE), 0)

    assert serve(worker) is None
    assert "execute_model" not in vars(worker.model_runner) and not folder.root.exists()


@pytest.mark.parametrize(("drafts", "sampled_steps"), [(0, 17), (19, 3)])
def test_every_chunk_of_a_prompt_is_sampled_and_drafts_are_no_prompt(serve, monkeypatch, drafts, sampled_steps):
    monkeypatch.setattr(entropy, "_EVERY_SECONDS", float("inf"))
    worker = Worker(Cluster(((20,),) * 17), 0)
    known = {"num_scheduled_tokens": {"a": 20}, "scheduled_spec_decode_tokens": {"a": [0] * drafts}}
    scheduler = SimpleNamespace(
        schedule=lambda step, n: SimpleNamespace(step=step, total_num_scheduled_tokens=n, **known)
    )
    monkeypatch.setattr(worker, "serve", lambda _: Worker.serve(worker, scheduler))

    assert serve(worker).totals.audited.tolist() == [8 * sampled_steps] * len(LAYERS)


def test_a_kernel_whose_rule_is_not_known_shows_as_coverage_with_one_line_and_is_not_replaced(serve, warnings):
    worker = Worker(Cluster(ALONE, kernel="monolithic", method="Custom"), 0)
    state = serve(worker)

    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([0, 0], [15, 15])
    (line,) = warnings()
    assert "[1, 2]" in line and "--moe-backend marlin" in line
    assert state.reports.recomputed is None
    assert [runner.router.capture_fn for runner in worker.model_runner.runners] == [None, None]


@pytest.mark.parametrize("kernel", ["monolithic", "both"])
def test_a_kernel_that_routes_by_itself_is_recomputed_and_counted_once(serve, warnings, kernel):
    worker = Worker(Cluster(ALONE, kernel=kernel, graphs=True), 0)
    state = serve(worker)

    assert state.totals.counts.tolist() == worker.cluster.expected().tolist()
    assert state.reports.recomputed.layers == LAYERS and not warnings()


@pytest.mark.parametrize(("allowed", "tokens"), [("", 0), ("1", 15)])
def test_a_layer_that_gives_its_ids_only_at_a_cost_needs_consent(serve, warnings, monkeypatch, allowed, tokens):
    monkeypatch.setenv("MOESCOPE_SLOW_KERNELS", allowed)
    worker = Worker(Cluster(ALONE), 0)
    mega = worker.model.layers[2]["experts"] = torch.nn.Identity()
    mega.layer_id, mega.capture_fn = 2, None
    worker.model_runner.runners[1].router._compute_routing = lambda _, logits, __: (
        mega.capture_fn and mega.capture_fn(logits.topk(2).indices),
        logits.topk(2),
    )[1]

    assert serve(worker).totals.tokens.tolist() == [15, tokens]
    assert ["MOESCOPE_SLOW_KERNELS=1" in line for line in warnings()] == ([] if allowed else [True])


@pytest.mark.parametrize("reload", ["reload_weights", "finish_weight_update"])
def test_router_digests_follow_a_reload(serve, reload):
    worker, before = Worker(Cluster(ALONE), 0), []

    def then():
        before.extend(worker.moescope.recorder.identity.model.digests)
        getattr(worker, reload)()

    after = serve(worker, then).identity.model.digests
    assert after == tuple(gate_digest(block["gate"]) for block in worker.model.layers[1:])
    assert len({*before, *after}) == 4


@pytest.mark.parametrize(("entry", "keyed"), [(torch.ops.aten.add, False), (lambda: None, True)])
def test_the_compile_cache_gets_another_key_only_where_the_taps_are_in_the_graph(serve, entry, keyed):
    worker, key = Worker(Cluster(ALONE), 0), {}
    for runner in worker.model_runner.runners:
        runner._forward_entry = entry
    serve(worker, lambda: key.update(sys.modules["vllm.envs"].environment_variables))

    assert bool(key) == keyed


def test_a_fused_decode_path_that_skips_the_router_is_named_once(serve, warnings):
    worker = Worker(Cluster(ALONE * 3), 0)
    runner, load_model = worker.model_runner.runners[1], worker.compile_or_warm_up_model

    def warm_up():
        load_model()
        routed = runner.router._compute_routing
        runner.router._compute_routing = lambda x, logits, *a, **k: (
            routed(x, logits, *a, **k) if len(logits) > 1 else logits.topk(2)
        )

    worker.compile_or_warm_up_model = warm_up
    state = serve(worker)

    assert state.totals.tokens.tolist() == [45, 42]
    (line,) = warnings()
    assert "[2]" in line and "MOESCOPE_SLOW_KERNELS=1" in line


def test_layers_of_an_unknown_version_show_as_coverage(serve, warnings):
    worker = Worker(Cluster(ALONE), 0)
    worker.model = torch.nn.Linear(2, 2)
    vars(worker.vllm_config.model_config).update(
        is_moe=True, get_num_experts=lambda: 8, get_num_experts_per_tok=lambda: 2, get_total_num_hidden_layers=lambda: 3
    )
    state = serve(worker)

    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([0] * 3, [15] * 3)
    (line,) = warnings()
    assert "vLLM 0.30 to 0.36" in line


def test_zero_experts_do_not_look_like_a_hot_expert_0(serve):
    class ZeroExpertRouter(Router):
        zero_expert_type = "identity"

        def _compute_routing(self, *args, **kwargs):
            weights, ids = super()._compute_routing(*args, **kwargs)
            return weights * (ids < 5), ids * (ids < 5)

    worker = Worker(Cluster(ALONE), 0)
    for runner in worker.model_runner.runners:
        runner.router = ZeroExpertRouter()
    state = serve(worker)

    assert state.totals.counts.tolist() == (worker.cluster.expected() * (np.arange(8) < 5)).tolist()
    assert state.totals.tokens.tolist() == [15, 15]
    assert "standard routers" in state.reports.steering.refusals["tau"]


def test_a_monolithic_kernel_takes_a_temperature_and_refuses_a_bias(serve, monkeypatch):
    monkeypatch.setenv("MOESCOPE_STEERING", "1")
    seen = []

    def kernel(self, x, router_logits):
        seen.append(router_logits)
        return router_logits.topk(2)

    monkeypatch.setattr(vllm_cluster.RoutedExperts, "forward_monolithic", kernel)
    worker = Worker(Cluster(ALONE, kernel="monolithic"), 0)
    monkeypatch.setattr(worker, "compile_or_warm_up_model", lambda: None)

    def steer():
        for tuning in Tuning(LAYERS, tau=np.full(2, 2.0)), Tuning(LAYERS, bias=np.full((2, 8), 0.1)):
            batch = SimpleNamespace(step=0, total_num_scheduled_tokens=5, moescope_update=TuningUpdate("", tuning))
            worker.model_runner.execute_model(batch)

    answer = serve(worker, steer).reports.steering

    assert torch.equal(seen[-1], seen[1] / 2)
    assert answer.actions == ("tau",) and "--moe-backend triton" in answer.error


def test_a_worker_that_is_shut_down_sends_its_last_heartbeat(serve, folder):
    worker = Worker(Cluster(), 0)

    def then():
        worker.shutdown()
        eventually(lambda: any(state.reports.progress.closed for state in published(folder)), 10)

    assert serve(worker, then).totals.counts.any()
