"""What the plugin does with layers that it cannot see and engines that it does not know."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines import vllm_plugin
from moescope.routing.tuning import Tuning
from tests.support import vllm_cluster
from tests.support.models import published
from tests.support.rigs import in_rig
from tests.support.vllm import environment
from tests.support.vllm_cluster import LAYERS, Cluster, Router, Worker, start_worker

ALONE = ((5,), (1,), (9,))


@pytest.fixture
def serve(folder, monkeypatch):
    """Serves a worker's steps in this process, and returns what it published."""
    monkeypatch.setenv("MOESCOPE_DIR", str(folder.root))

    def serve(worker, then=lambda: None):
        before = set(sys.modules)
        try:
            worker.serve(start_worker(worker))
            then()
        finally:
            for name in set(sys.modules) - before:
                if name.partition(".")[0] == "vllm":
                    del sys.modules[name]
        if hasattr(worker, "moescope"):
            worker.moescope.recorder.close()
        return next(iter(published(folder)), None)

    return serve


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "moescope"]


def test_without_the_variable_nothing_is_touched(serve, folder, monkeypatch):
    monkeypatch.delenv("MOESCOPE_DIR")
    worker = Worker(Cluster(ALONE), 0)

    assert serve(worker) is None
    assert "execute_model" not in vars(worker.model_runner) and not folder.root.exists()


def test_a_vllm_without_the_seams_is_left_alone(folder, monkeypatch, caplog):
    monkeypatch.setenv("MOESCOPE_DIR", str(folder.root))
    with mock.patch.dict(sys.modules, {"vllm.v1.worker.worker_base": SimpleNamespace()}):
        vllm_plugin()
    assert warnings(caplog) == ["moescope: cannot watch this vllm; it runs unwatched"]


def test_a_closed_kernel_shows_as_coverage_with_one_line_and_is_not_replaced(serve, caplog):
    worker = Worker(Cluster(ALONE, kernel="closed"), 0)
    state = serve(worker)

    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([0, 0], [15, 15])
    (line,) = warnings(caplog)
    assert "[1, 2]" in line and "--moe-backend triton" in line
    for runner in worker.model_runner.runners:
        assert runner.routed_experts.routing_sink is None and runner.router.capture_fn is None


@pytest.mark.parametrize(("allowed", "tokens"), [("", 0), ("1", 15)])
def test_a_sink_that_costs_a_fused_kernel_needs_consent(serve, monkeypatch, allowed, tokens):
    monkeypatch.setattr(vllm_cluster, "triton_kernels_version", "3.5.1", raising=False)
    monkeypatch.setenv("MOESCOPE_SLOW_KERNELS", allowed)

    assert serve(Worker(Cluster(ALONE, kernel="sink"), 0)).totals.tokens.tolist() == [tokens] * 2


def test_vllms_own_capture_of_routed_experts_goes_on(serve):
    worker, theirs = Worker(Cluster(ALONE, kernel="sink"), 0), []
    worker.model_runner.runners[0].routed_experts.routing_sink = SimpleNamespace(capture_fn=theirs.append)

    assert serve(worker).totals.counts.tolist() == worker.cluster.expected().tolist()
    assert list(map(len, theirs)) == [5, 5, 1, 9]


def test_a_fused_decode_path_that_skips_the_router_is_named_once(serve, caplog):
    worker = Worker(Cluster(ALONE * 3), 0)
    runner, load_model = worker.model_runner.runners[1], worker.compile_or_warm_up_model

    def warm_up():
        load_model()
        routed = runner.router._compute_routing
        runner.router._compute_routing = lambda x, logits, *a, **k: len(logits) > 1 and routed(x, logits, *a, **k)

    worker.compile_or_warm_up_model = warm_up
    state = serve(worker)

    assert state.totals.tokens.tolist() == [45, 42]
    (line,) = warnings(caplog)
    assert "[2]" in line and "MOESCOPE_SLOW_KERNELS=1" in line


def test_layers_of_an_unknown_version_show_as_coverage(serve, caplog):
    worker = Worker(Cluster(ALONE), 0)
    worker.model = torch.nn.Linear(2, 2)
    vars(worker.vllm_config.model_config).update(
        is_moe=True, get_num_experts=lambda: 8, get_num_experts_per_tok=lambda: 2, get_total_num_hidden_layers=lambda: 3
    )
    state = serve(worker)

    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([0] * 3, [15] * 3)
    (line,) = warnings(caplog)
    assert "vLLM 0.36" in line


def test_a_changed_model_runner_stops_the_recording_and_not_the_engine(serve, monkeypatch, caplog):
    state = property(lambda self: SimpleNamespace(), lambda self, value: None)
    monkeypatch.setattr(vllm_cluster.ModelRunner, "execute_model_state", state, raising=False)

    assert "input_batch" in serve(Worker(Cluster(ALONE), 0)).reports.error
    assert len(warnings(caplog)) == 1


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
    monkeypatch.setattr(vllm_cluster.RoutedExperts, "forward_monolithic", lambda _, x, logits: seen.append(logits))
    worker = Worker(Cluster(ALONE, kernel="closed"), 0)
    monkeypatch.setattr(worker, "compile_or_warm_up_model", lambda: None)

    def steer():
        for tuning in Tuning(LAYERS, tau=np.full(2, 2.0)), Tuning(LAYERS, bias=np.full((2, 8), 0.1)):
            batch = SimpleNamespace(step=0, total_num_scheduled_tokens=5, moescope_update=TuningUpdate("", tuning))
            worker.model_runner.execute_model(batch)

    answer = serve(worker, steer).reports.steering

    assert torch.equal(seen[-1], seen[1] / 2)
    assert answer.actions == ("tau",) and "--moe-backend triton" in answer.error


@pytest.mark.rig
def test_the_stand_ins_assumptions_hold_in_the_real_package(tmp_path):
    command = in_rig("vllm", "python", "-P", Path(__file__).with_name("vllm_parts.py"))
    answer = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr[-4000:]
