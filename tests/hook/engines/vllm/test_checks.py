"""Checks of real `vllm serve` processes, by a real agent with its default settings."""

import contextlib

import numpy as np
import pytest

import moescope
from moescope.hook.engines.transformers.layers import find_layers
from tests.support.agent import eventually, free_port, running_agent
from tests.support.checks import (
    checked,
    held,
    latest,
    letters,
    modest_expert,
    rounds,
    save,
    trained_model,
    users,
    with_experts_permuted,
)
from tests.support.models import published
from tests.support.vllm import EAGER, NEWEST, OLDEST, prompts, rebalance, reference_counts, serving

pytestmark = [pytest.mark.rig, pytest.mark.timeout(1800)]

PROMPTS = prompts([5, 17, 70, 33, 1])
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("checks")
    save(trained_model(), home / "good")
    save(with_experts_permuted(trained_model()), home / "bad")
    return home


@pytest.fixture(scope="module")
def reference(home):
    """Made in transformers."""
    result = moescope.check(trained_model(), letters())
    result.save(home / "reference.npz")
    return result.check


@contextlib.contextmanager
def served(home, folder, name, *arguments, **options):
    with serving(home, home / name, *arguments, folder=folder, tokenizer=True, **options) as server:
        yield server
    assert "moescope:" not in server.log.read_text()


def label(agent):
    ((labels, _),) = agent.series("moe_model_info")
    return labels["checkpoint"]


def assert_users_are_untouched(server, agent, folder, checks):
    """They get the same answers, and their totals hold nothing of the checks that ran between their tokens."""
    before, model = agent.counts(), trained_model()
    alone = [server.complete(prompt)["token_ids"] for prompt in PROMPTS]

    def ask(number):
        return server.complete(PROMPTS[number % len(PROMPTS)], cache_salt=str(number))["token_ids"]

    with users(ask) as answers:
        verdicts = [checked("--dir", folder.root)[1]["verdict"] for _ in range(checks)]
    assert verdicts == ["same"] * checks
    assert all(answer == alone[number % len(PROMPTS)] for number, answer in answers)
    times = 1 + np.bincount([number % len(PROMPTS) for number, _ in answers], minlength=len(PROMPTS))
    each = [reference_counts(model, [prompt], [output]) for prompt, output in zip(PROMPTS, alone, strict=True)]
    eventually(lambda: np.array_equal(agent.counts() - before, np.tensordot(times, each, 1)))
    assert {value for _, value in agent.series("moe_coverage_ratio")} == {1}


def test_damage_is_found_in_mid_run_and_the_label_follows_a_reload(home, reference, folder):
    permuted = find_layers(with_experts_permuted(trained_model())).model.fingerprint
    with running_agent(folder) as agent, served(home, folder, "good", *EAGER) as server:
        assert latest(agent)["worst"]["verdict"] == "unknown"
        assert (agent.counts().sum(), held(agent)) == (0, set())
        status, report = checked("--dir", folder.root, "--against", home / "reference.npz")
        assert (status, report["verdict"]) == (0, "same")
        assert report["loss"] == pytest.approx(reference.text_loss, abs=1e-3)
        assert_users_are_untouched(server, agent, folder, 4)

        expert = modest_expert(reference, 1)
        server.call("scale_expert", 1, expert, 0.5)
        status, report = checked("--dir", folder.root)
        assert (status, report["layer"], report["experts"], report["ranks"]) == (1, 1, [expert], [0])
        assert agent.value("moe_check_blamed", layer="1", experts=str(expert)) == 1
        server.call("scale_expert", 1, expert, 2)
        assert checked("--dir", folder.root)[1]["verdict"] == "same"

        assert label(agent) == reference.model.fingerprint != permuted
        for name, wanted in (("bad", permuted), ("good", reference.model.fingerprint)):
            server.call("reload_weights", weights_path=str(home / name))
            eventually(lambda wanted=wanted: label(agent) == wanted)
        assert "failed" not in rounds(agent)


@slow
def test_damage_is_found_after_a_restart_and_a_rollback_clears_it(home, reference, folder):
    permuted = find_layers(with_experts_permuted(trained_model())).model.fingerprint
    with running_agent(folder) as agent:
        with served(home, folder, "good", *EAGER):
            assert latest(agent)["worst"]["verdict"] == "unknown"
        with served(home, folder, "bad", *EAGER):
            eventually(lambda: "model_broken" in held(agent), 180)
            assert agent.get("/api/v1/gateway").status_code == 503
            assert label(agent) == permuted
        with served(home, folder, "good", *EAGER) as server:
            eventually(lambda: agent.value("moe_check_verdict", verdict="same") == 1, 180)
            assert (held(agent), agent.get("/api/v1/gateway").json()["status"]) == (set(), "ok")
            server.call("scale_expert", 3, modest_expert(reference, 3), "nan")  # No router comes after it.
            assert checked("--dir", folder.root)[1]["verdict"] == "broken"
        assert "failed" not in rounds(agent)


@slow
@pytest.mark.parametrize(
    ("arguments", "rig", "replicas", "holders"),
    [
        ((), NEWEST, 1, lambda expert: [0]),
        (EAGER, OLDEST, 1, lambda expert: [0]),
        ((*EAGER, "--tensor-parallel-size", 2), NEWEST, 1, lambda expert: [0, 1]),
        ((*EAGER, "--pipeline-parallel-size", 2), NEWEST, 1, lambda expert: [1]),
        ((*EAGER, "--data-parallel-size", 2), NEWEST, 2, lambda expert: [0, 1]),  # Each holds half of every expert.
    ],
    ids=["compiled", "oldest", "tensor", "pipeline", "data"],
)
def test_every_layout_agrees_with_transformers_and_names_the_rank(
    home, reference, folder, arguments, rig, replicas, holders
):
    with running_agent(folder) as agent, served(home, folder, "good", *arguments, rig=rig) as server:
        assert (len(latest(agent)["replicas"]), label(agent)) == (replicas, reference.model.fingerprint)
        report = checked("--dir", folder.root, "--against", home / "reference.npz")[1]
        assert (report["verdict"], None in report["errors"]) == ("same", False)
        assert_users_are_untouched(server, agent, folder, 4)
        server.call("scale_expert", 2, expert := modest_expert(reference, 2), 0.5)
        report = checked("--dir", folder.root)[1]
        assert (report["layer"], report["experts"], report["ranks"]) == (2, [expert], holders(expert))


@slow
def test_replicas_with_a_server_each_are_checked_through_their_own(home, folder):
    arguments = ["--data-parallel-size", 2, "--data-parallel-size-local", 2, "--data-parallel-multi-port-external-lb"]
    arguments += ["--data-parallel-supervisor-port", free_port(), "--data-parallel-rpc-port", free_port()]
    with running_agent(folder) as agent, served(home, folder, "good", *EAGER, *arguments):
        assert sorted(report["verdict"] for report in latest(agent)["replicas"]) == ["same", "unknown"]
        assert len({state.reports.checkable.api.port for state in published(folder)}) == 2


@slow
def test_steering_is_not_blamed_and_a_sleeping_engine_is_left_alone(home, folder):
    with running_agent(folder) as agent, served(home, folder, "good", *EAGER, MOESCOPE_STEERING=1) as server:
        latest(agent)
        with server.busy(PROMPTS[0]):
            assert rebalance(folder, "--tau", 0.2, "--force").returncode == 0
            status, report = checked("--dir", folder.root)
            assert (status, report["verdict"], "Steering" in report["summary"]) == (0, "unknown", True)
            assert rebalance(folder, "--reset").returncode == 0
        assert checked("--dir", folder.root)[1]["verdict"] == "same"

        assert server.http.post("/pause").is_success
        agent.write("POST", "/api/v1/check")
        eventually(lambda: agent.get("/api/v1/check").json()["problem"].startswith("the engine is"))
        assert server.http.post("/resume").is_success
        assert checked("--dir", folder.root)[1]["verdict"] == "same"


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_200_checks_under_traffic_raise_nothing(home, reference, folder, dtype):
    with running_agent(folder) as agent, served(home, folder, "good", *EAGER, "--dtype", dtype) as server:
        latest(agent)
        with users(lambda number: server.complete(prompts([1 + number % 90], number)[0])):
            verdicts = [checked("--dir", folder.root)[1]["verdict"] for _ in range(200)]
        assert verdicts == ["same"] * 200
        assert checked("--dir", folder.root, "--against", home / "reference.npz")[0] == 0
