"""The plugin in real SGLang servers."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from moescope.exchange.folder import Folder
from moescope.exchange.tuning import DryRun, Schedule, write_schedule
from moescope.hook.engines.transformers.layers import find_layers
from moescope.routing.tuning import Tuning
from tests.support.agent import MOESCOPE, eventually, running_agent
from tests.support.models import published
from tests.support.sglang import NAME, NEWEST, OLDER, free_ports, launched, tiny_checkpoint
from tests.support.vllm import prompts, reference_counts

pytestmark = pytest.mark.rig

LAYERS = (0, 1, 2, 3)
ADMIN_KEY = "for-reloads"
# One is longer than a chunk of prefill. No two start alike, so nothing comes from the prefix cache.
PROMPTS = [[first, *rest] for first, rest in enumerate(prompts([4, 17, 90, 33]), 20)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    return path, tiny_checkpoint(path)


@pytest.fixture(scope="module")
def balanced(checkpoint, tmp_path_factory):
    """Two ranks with expert parallelism, four redundant experts, SGLang's own balancer, and steering armed."""
    home = tmp_path_factory.mktemp("balanced")
    folder = Folder(home / "exchange")
    arguments = ["--tp-size", 2, "--ep-size", 2, "--ep-num-redundant-experts", 4, "--enable-eplb"]
    arguments += ["--eplb-rebalance-num-iterations", 16, "--admin-api-key", ADMIN_KEY]
    with launched(home, checkpoint[0], *arguments, folder=folder, MOESCOPE_STEERING=1) as wait:
        yield wait(), folder


def counted(*folders):
    states = [state for folder in folders for state in published(folder)]
    assert not any(state.reports.error or state.reports.unseen for state in states)
    return sum(state.totals.in_layers(state.identity.model.layers, LAYERS).counts for state in states)


def order(folder, tuning, trial=None):
    """Writes a schedule as the agent does, and returns the report of each rank."""
    name = str(time.monotonic())
    folder.create_for_agent()
    write_schedule(
        folder.schedule(published(folder)[0].reports.steering.address), Schedule(name, ((tuning, np.inf),), trial)
    )

    def answers():
        found = [state.reports.steering for state in published(folder)]
        return all(answer.orders == name for answer in found) and found

    return eventually(answers)


def rebalance(server, folder, *change):
    """Runs the command, with the traffic that its measurements need."""
    with subprocess.Popen([Path(sys.executable).with_name("rebalance"), "--dir", folder.root, *change]) as run:
        while run.poll() is None:
            server.complete(prompts([200], time.monotonic_ns())[0], 1)
    return run.returncode


def steered_logprobs(model, prompt, output, tau, bias):
    """By transformers, with a router that is written out here."""

    def route(router, inputs, outputs):
        logits = outputs[0] if outputs[0].min() < 0 else outputs[0].log()
        ids = (logits / tau + bias).topk(2).indices
        return outputs[0], (logits / tau).gather(1, ids).softmax(-1), ids

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.gate.register_forward_hook(route))
        logits = model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(output)), output].tolist()


def test_counts_are_exact_while_the_balancer_moves_experts(balanced, checkpoint):
    server, folder = balanced
    for _ in range(2):
        assert server.http.get("/health_generate").is_success
    outputs = server.complete_all(PROMPTS, 12)
    expected = reference_counts(checkpoint[1], PROMPTS, outputs)
    with running_agent(folder) as agent:
        # Neither the warm-up request nor the probes are in it.
        eventually(lambda: np.array_equal(agent.counts(), expected))
    first, second = sorted(published(folder), key=lambda state: state.identity.rank)
    assert second.totals.counts.sum() == 0
    assert np.array_equal(first.totals.tokens, first.totals.scheduled)
    assert first.totals.phase_tokens[0, 0] >= sum(map(len, PROMPTS)) and first.totals.step_seconds[:2].all()
    assert np.array_equal(first.totals.device_routes.sum(axis=1), expected.sum(axis=1))
    assert first.totals.device_routes.all() and first.totals.entropy.all()
    assert first.totals.audited.all() and not first.totals.invalid.any() and not first.totals.positions_invalid.any()
    assert first.placement.devices == 2
    assert not np.array_equal(first.placement.slots, np.tile(np.arange(12) % 8, (4, 1)))
    assert all(set(row) == set(range(8)) for row in first.placement.slots)


def test_the_fingerprint_follows_a_reload_of_the_weights(balanced, checkpoint, tmp_path):
    server, folder = balanced
    other, admin = tiny_checkpoint(tmp_path, seed=1), {"Authorization": f"Bearer {ADMIN_KEY}"}
    for path, model in ((tmp_path, other), checkpoint):
        answer = server.http.post("/update_weights_from_disk", json={"model_path": str(path)}, headers=admin)
        assert answer.is_success, answer.text
        server.complete(PROMPTS[0], 1)
        wanted = [find_layers(model).model.fingerprint] * 2
        eventually(lambda wanted=wanted: [state.identity.model.fingerprint for state in published(folder)] == wanted)


def test_the_model_is_described_as_in_transformers(balanced, checkpoint):
    ours, theirs = published(balanced[1])[0].identity.model, find_layers(checkpoint[1]).model
    assert (ours.name, ours.layers, ours.experts, ours.top_k) == (NAME, LAYERS, 8, 2)
    assert (ours.fingerprint, ours.parameters) == (theirs.fingerprint, theirs.parameters)


def test_both_ranks_steer_from_the_same_step_and_a_reset_restores_the_outputs(balanced, checkpoint):
    server, folder = balanced
    prompt, bias = [50, *prompts([24], seed=1)[0]], np.linspace(-1, 1, 8, dtype=np.float32)
    before, logprobs, _ = server.complete(prompt)
    assert logprobs == pytest.approx(steered_logprobs(checkpoint[1], prompt, before, 1, 0), abs=1e-3)

    first, second = order(folder, Tuning(LAYERS, np.full(4, 0.5, np.float32), np.tile(bias, (4, 1))))
    assert (first.digest, first.step) == (second.digest, second.step) and first.actions == ("tau", "bias")
    output, steered, cached = server.complete(prompt)
    assert cached == 0
    assert steered == pytest.approx(steered_logprobs(checkpoint[1], prompt, output, 0.5, torch.tensor(bias)), abs=1e-3)
    assert steered != pytest.approx(logprobs, abs=1e-2)

    order(folder, Tuning())
    after, again, cached = server.complete(prompt)
    assert after == before and again == pytest.approx(logprobs, abs=1e-4) and cached


def test_a_dry_run_changes_nothing_and_predicts_the_entropy(balanced):
    server, folder = balanced
    hotter = Tuning(LAYERS, np.full(4, 2, np.float32))
    assert not order(folder, Tuning(), DryRun("trial", (Tuning(), hotter), 32, 60))[0].actions
    server.complete([51, *prompts([60], seed=2)[0]], 1)
    forecast = eventually(lambda: next(filter(None, (s.reports.forecast for s in published(folder))), None))
    now, then = np.array(forecast.entropy)
    assert (then > now).all()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("release", [NEWEST, *OLDER])
def test_counts_are_exact_and_outputs_bit_identical_to_those_without_the_plugin(checkpoint, tmp_path, folder, release):
    answers, armed = [], Folder(tmp_path / "armed")
    for variables in ({}, {"folder": folder}, {"folder": armed, "MOESCOPE_STEERING": 1}):
        with launched(tmp_path, checkpoint[0], release=release, **variables) as wait:
            answers.append([wait().complete(prompt) for prompt in PROMPTS])
            assert folder.root.exists() == bool(variables)
            if own := variables.get("folder"):
                expected = reference_counts(checkpoint[1], PROMPTS, [output for output, _, _ in answers[0]])
                eventually(lambda own=own, expected=expected: np.array_equal(counted(own), expected))
                (state,) = published(own)
                assert (state.identity.version, state.reports.unavailable) == (release, {})
                assert state.identity.model.parameters == find_layers(checkpoint[1]).model.parameters
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.slow
@pytest.mark.parametrize("release", [NEWEST, *OLDER])
@pytest.mark.parametrize("layout", ["pipeline", "replicas", "attention"])
def test_ranks_add_up_and_all_follow_the_command_and_its_reset(checkpoint, tmp_path, folder, layout, release):
    if layout == "attention" and release != NEWEST:
        pytest.skip("older releases may not run attention DP on a CPU; 0.5.18 asks for pinned memory")
    groups = ["--tp-size", 2, "--attn-dp-size", 2]
    flags = {"pipeline": ["--pp-size", 2], "replicas": ["--dp-size", 2], "attention": groups}
    targets = [{}] if layout == "pipeline" else [{"routed_dp_rank": 0}, {"routed_dp_rank": 1}]
    with (
        running_agent(folder) as agent,
        launched(tmp_path, checkpoint[0], *flags[layout], folder=folder, release=release, MOESCOPE_STEERING=1) as wait,
    ):
        server = wait()
        expected = reference_counts(checkpoint[1], PROMPTS, server.complete_all(PROMPTS))
        eventually(lambda: np.array_equal(agent.counts(), expected))
        assert sorted((s.identity.rank, s.identity.ranks) for s in published(folder)) == [(0, 2), (1, 2)]
        assert all(state.totals.counts.any() for state in published(folder))

        prompt = [50, *prompts([24], seed=1)[0]]
        before = [server.complete(prompt, **target) for target in targets]
        assert rebalance(server, folder, "--tau", "0.5") == 0
        first, second = (state.reports.steering for state in published(folder))
        assert first.actions == second.actions == ("tau",)
        assert first.reads_schedule + second.reads_schedule == (2 if layout == "replicas" else 1)
        assert layout != "attention" or first.step == second.step
        for target, (_, plain, _) in zip(targets, before, strict=True):
            output, logprobs, cached = server.complete(prompt, **target)
            assert logprobs == pytest.approx(steered_logprobs(checkpoint[1], prompt, output, 0.5, 0), abs=1e-3)
            assert logprobs != pytest.approx(plain, abs=1e-2) and not cached

        assert rebalance(server, folder, "--reset") == 0
        for target, (output, logprobs, _) in zip(targets, before, strict=True):
            assert server.complete(prompt, **target)[:2] == (output, pytest.approx(logprobs, abs=1e-4))


@pytest.mark.slow
def test_one_engine_on_two_nodes_adds_up_over_two_agents(checkpoint, tmp_path):
    arguments = ["--tp-size", 2, "--attn-dp-size", 2, "--nnodes", 2]
    arguments += ["--dist-init-addr", f"127.0.0.1:{free_ports()}"]
    with contextlib.ExitStack() as stack:
        waits, agents = [], []
        for node in "10":
            home, folder = tmp_path / node, Folder(tmp_path / node / "exchange")
            home.mkdir()
            waits.append(
                stack.enter_context(launched(home, checkpoint[0], *arguments, "--node-rank", node, folder=folder))
            )
            agents.append(stack.enter_context(running_agent(folder)))
            # Every node checks that the first one's ports are free, so on one machine that one has to start last.
            eventually(lambda log=home / "sglang.log": "server_args=" in log.read_text(), 500)
        expected = reference_counts(checkpoint[1], PROMPTS, waits[-1]().complete_all(PROMPTS))
        eventually(lambda: np.array_equal(sum(agent.counts() for agent in agents), expected))
        for agent in agents:
            (engine,) = agent.get("/api/v1/status").json()["engines"]
            assert (engine["engine"], engine["partial"]) == ("sglang@127.0.0.1", True)
            assert agent.counts().any()


@pytest.mark.slow
def test_the_commands_work_on_a_grouped_sigmoid_router_with_dense_layers_and_shared_experts(tmp_path, folder):
    model = tiny_checkpoint(tmp_path / "model", "glm4_moe")
    with (
        running_agent(folder) as agent,
        launched(tmp_path, tmp_path / "model", folder=folder, MOESCOPE_STEERING=1) as wait,
    ):
        server = wait()
        expected = reference_counts(model, PROMPTS, server.complete_all(PROMPTS))
        eventually(lambda: np.array_equal(agent.counts(), expected))
        ours, theirs = published(folder)[0].identity.model, find_layers(model).model
        assert (ours.layers, ours.scoring, ours.corrected) == ((1, 2, 3), "sigmoid", True)
        assert ours.fingerprint == theirs.fingerprint
        assert ours.activation_ratios() == pytest.approx(theirs.activation_ratios(), rel=0.01)

        doctor = [*MOESCOPE, "doctor", "--dir", folder.root, "--pid", str(server.pid)]
        report = subprocess.run(doctor, capture_output=True, text=True)
        assert report.returncode == 0 and "has the plugin and this folder" in report.stdout, report.stdout

        before = server.complete(PROMPTS[1])[1]
        for change, same in ((["--tau", "0.5"], False), (["--reset"], True)):
            assert rebalance(server, folder, *change) == 0
            assert (server.complete(PROMPTS[1])[1] == pytest.approx(before, abs=1e-4)) == same
