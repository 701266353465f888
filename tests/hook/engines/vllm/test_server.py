"""Real `vllm serve` processes on a tiny model, with a real agent. Each server starts once, and one runs at a time."""

import contextlib
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from moescope.exchange.folder import Folder
from moescope.hook.engines.transformers.layers import find_layers
from moescope.routing.model import joined
from tests.support.agent import eventually, running_agent
from tests.support.models import published
from tests.support.vllm import EACH_RIG, EAGER, PENDING, prompts, rebalance, reference_counts, serving, tiny_checkpoint

pytestmark = [pytest.mark.rig, pytest.mark.timeout(1800)]

PROMPTS = prompts([5, 17, 150, 33, 1, 64])  # One is longer than a step, so it is prefilled in chunks.


@pytest.fixture(scope="module", params=EACH_RIG)
def rig(request):
    return request.param


@pytest.fixture(scope="module")
def home(tmp_path_factory, rig):
    """Holds the checkpoint, and the cache of compiled graphs that all servers share."""
    return tmp_path_factory.mktemp(rig)


@pytest.fixture(scope="module")
def model(home):
    return tiny_checkpoint(home / "model")


@pytest.fixture(scope="module")
def unwatched(home, model, rig):
    """The outputs of a server without MOESCOPE_DIR. It leaves its compiled graph in the cache."""
    with serving(home, home / "model", rig=rig) as server:
        outputs = server.complete_all(PROMPTS)
    assert "moescope:" not in server.log.read_text()
    return outputs


@contextlib.contextmanager
def watched(home, model, *arguments, checkpoint="model", **variables):
    """A server and its agent, after the prompts have been served."""
    folder = Folder(home / f"exchange{len(list(home.iterdir()))}")
    with (
        running_agent(folder, "--config", write_config(home)) as agent,
        serving(home, home / checkpoint, *arguments, folder=folder, **variables) as server,
    ):
        warm_up = server.spied()
        outputs = server.complete_all(PROMPTS)
        spied = server.spied() - warm_up
        eventually(lambda: agent.counts().sum() >= spied.sum())
        yield SimpleNamespace(**locals(), counts=agent.counts())
    assert "moescope:" not in server.log.read_text()


def write_config(home):
    (home / "agent.yaml").write_text(json.dumps({"window_seconds": 600, "state_dir": str(home / "state")}))
    return home / "agent.yaml"


def assert_exact(run):
    assert run.warm_up.any()
    assert run.counts.tolist() == run.spied.tolist()
    tokens = sum(len(prompt) + len(output) - 1 for prompt, output in zip(PROMPTS, run.outputs, strict=True))
    assert set(run.counts.sum(axis=1)) == {tokens * run.model.config.num_experts_per_tok}
    assert {value for _, value in run.agent.series("moe_coverage_ratio")} == {1}
    states = published(run.folder)
    assert not any(state.totals.invalid.any() or state.totals.positions_invalid.any() for state in states)
    assert any(state.totals.positions_audited.all() for state in states)
    # Other kernels round otherwise, which now and then decides a tie the other way.
    assert np.abs(run.counts - reference_counts(run.model, PROMPTS, run.outputs)).sum() <= 0.01 * run.counts.sum()


def assert_same_model_as_in_transformers(run):
    ours, theirs = joined(state.identity.model for state in published(run.folder)), find_layers(run.model).model
    assert replace(ours, name=theirs.name, parameters=theirs.parameters) == theirs
    # Each pipeline stage holds a final norm, and only transformers takes a correction bias for a buffer.
    assert vars(ours.parameters) == pytest.approx(vars(theirs.parameters), rel=2e-4)


class TestCompiled:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, home, model, unwatched, rig):
        with watched(home, model, rig=rig, MOESCOPE_STEERING=1) as run:
            yield run

    def test_counts_are_exact_and_the_graph_is_cached_apart_from_the_one_without_the_hook(self, run, home):
        assert_exact(run)
        assert len(list((home / "cache").glob("torch_compile_cache/torch_aot_compile/*/rank_0_0/model"))) == 2

    def test_outputs_equal_those_without_the_plugin(self, run, unwatched):
        assert run.outputs == unwatched

    def test_phase_step_time_entropy_and_activation_are_published(self, run):
        assert_same_model_as_in_transformers(run)
        phases = {labels["phase"]: tokens for labels, tokens in run.agent.series("moe_phase_tokens_total")}
        assert phases["prefill"] > 0 and phases["decode"] > 0 and sum(phases.values()) == run.counts[0].sum() / 2
        assert run.agent.value("moe_step_duration_seconds_sum", phase="decode") > 0
        assert 0.5 < run.agent.value("moe_router_entropy_nats", layer="0") < np.log(8)
        assert 0 < run.agent.value("moe_activation_ratio", kind="routed") < 2 / 8

    def test_a_bias_steers_the_compiled_graph_and_reset_restores_it(self, run, unwatched):
        with run.server.busy(prompts([100], seed=1)[0], tokens=32):
            assert rebalance(run.folder, "--bias", 2).returncode == 0
            assert run.server.complete_all(PROMPTS) != unwatched
            assert rebalance(run.folder, "--reset").returncode == 0
        assert run.server.complete_all(PROMPTS) == unwatched


@pytest.mark.slow
class TestTensorAndPipelineParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, home, model, unwatched, rig):
        with watched(home, model, *EAGER, "-tp", 2, "-pp", 2, rig=rig, MOESCOPE_STEERING=1) as run:
            yield run

    def test_replicas_count_once_and_stages_add_their_layers(self, run, unwatched):
        assert_exact(run)
        assert run.outputs == unwatched
        assert_same_model_as_in_transformers(run)
        states = sorted(published(run.folder), key=lambda state: state.identity.rank)
        assert [state.identity.model.layers for state in states] == [(0, 1), (0, 1), (2, 3), (2, 3)]
        assert [bool(state.totals.counts.any()) for state in states] == [True, False, True, False]
        assert [bool(state.totals.step_seconds.any()) for state in states] == [True, False, False, False]
        assert states[0].totals.distinct.tolist() == states[2].totals.distinct.tolist()
        assert [run.agent.value(name) for name in ("moe_ranks", "moe_hook_up", "moe_partial_view")] == [4, 1, 0]

    def test_an_idle_engine_answers_pending_and_obeys_from_its_next_step(self, run):
        before = run.server.complete(PROMPTS[0], logprobs=0)["logprobs"]
        answer = rebalance(run.folder, "--tau", 2, "--wait", 1)
        assert (answer.returncode, bool(re.search("Pending.*idle", answer.stdout))) == (PENDING, True)
        tempered = run.server.complete(PROMPTS[0], logprobs=0)["logprobs"]
        assert tempered["token_logprobs"][0] != before["token_logprobs"][0]

        assert rebalance(run.folder, "--reset", "--wait", 1).returncode == PENDING
        assert run.server.complete(PROMPTS[0], logprobs=0)["logprobs"] == before

    def test_all_ranks_switch_on_the_same_step_and_no_stale_prefix_is_reused(self, run):
        prompt, other = prompts([300, 100], seed=2)

        def ask():
            answer = run.server.complete(prompt, logprobs=0)
            return answer["logprobs"], (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

        before, _ = ask()
        assert ask()[1] > 0
        with run.server.busy(other, tokens=32):
            assert rebalance(run.folder, "--tau", 0.95).returncode == 0
        answers = [state.reports.steering for state in published(run.folder)]
        assert [answer.actions for answer in answers] == [("tau",)] * 4
        assert len({answer.step for answer in answers}) == 1
        tempered, cached = ask()
        assert tempered != before and cached == 0

        with run.server.busy(other, tokens=32):
            assert rebalance(run.folder, "--reset").returncode == 0
        assert ask() == (before, 0)
        run.server.spied()  # It fails if the ranks of a stage ever routed differently.

    def test_a_dry_run_predicts_from_live_logits_and_a_pause_stops_the_counts(self, run):
        with run.server.busy(prompts([100], seed=3)[0], tokens=32):
            assert rebalance(run.folder, "--tau", 2, "--dry-run").returncode == 0
            assert not any(state.reports.steering.actions for state in published(run.folder))
            assert rebalance(run.folder, "--pause").returncode == 0
            paused = run.agent.counts().sum(), run.server.spied().sum()
            eventually(lambda: run.server.spied().sum() > paused[1] + 1600)
            assert run.agent.counts().sum() < paused[0] + 1000
            assert rebalance(run.folder, "--resume").returncode == 0
            eventually(lambda: run.agent.counts().sum() > paused[0] + 1000)

    def test_router_digests_follow_a_reload_of_the_weights(self, run, home):
        other = tiny_checkpoint(home / "other", seed=1)
        wanted = find_layers(other).model.digests
        assert wanted != find_layers(run.model).model.digests

        run.server.call("reload_weights", weights_path=str(home / "other"))
        eventually(lambda: joined(state.identity.model for state in published(run.folder)).digests == wanted)


@pytest.mark.slow
def test_a_grouped_sigmoid_router_with_shared_experts_after_a_dense_layer(home, rig):
    model = tiny_checkpoint(home / "glm", "glm4_moe", moe_intermediate_size=64, tie_word_embeddings=False)
    with watched(home, model, *EAGER, checkpoint="glm", rig=rig) as run:
        assert_exact(run)
        assert_same_model_as_in_transformers(run)
        assert published(run.folder)[0].identity.model.layers == (1, 2, 3)
        refused = rebalance(run.folder, "--tau", 2)
        assert refused.returncode == 2 and "MOESCOPE_STEERING=1" in refused.stderr


@pytest.mark.slow
def test_a_compiled_monolithic_kernel_is_recomputed(home, model, unwatched, rig):
    # With a cache of its own, since the spy is no part of its key.
    with watched(home, model, rig=rig, SPY_MONOLITHIC=1, VLLM_CACHE_ROOT=home / "monolithic") as run:
        assert_exact(run)
        assert run.outputs == unwatched
        assert published(run.folder)[0].reports.recomputed.layers == (0, 1, 2, 3)
