"""Checks of real SGLang servers, by a real agent."""

import os

import numpy as np
import pytest
import torch

import moescope
from moescope.hook.engines.transformers.layers import find_layers
from moescope.offline.pretrained import load_pretrained
from tests.support.agent import eventually, running_agent
from tests.support.checks import (
    checked,
    experts_of,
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
from tests.support.sglang import NEWEST, RELEASES, launched
from tests.support.vllm import prompts, reference_counts

pytestmark = [pytest.mark.rig, pytest.mark.timeout(1800)]

FAMILY, KEY = "qwen3_moe", "s3cret"
EAGER_AGENT = os.environ | {"MOESCOPE_CHECK__INTERVAL_SECONDS": "3", "MOESCOPE_CHECK__API_KEY": KEY}
BALANCED = ["--tp-size", 2, "--ep-size", 2, "--ep-num-redundant-experts", 4, "--enable-eplb"]
BALANCED += ["--eplb-rebalance-num-iterations", 16]


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of the checkpoints and of a check made in transformers, and the expert that one of them damages."""
    home, model = tmp_path_factory.mktemp("checks"), trained_model(FAMILY)
    reference = moescope.check(model, letters())
    reference.save(home / "reference.npz")
    save(model, home / "good")
    experts_of(model, 2).down_proj.data[expert := modest_expert(reference.check, 2)] *= 0.5
    save(model, home / "expert")
    experts_of(model, 3).down_proj.data[:] = float("nan")
    save(model, home / "nan")
    save(with_experts_permuted(trained_model(FAMILY)), home / "permuted")
    model = trained_model(FAMILY)
    model.model.layers[2].mlp.gate.weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    save(model, home / "router")
    return home, expert


@pytest.mark.parametrize(
    ("arguments", "release", "replicas", "ranks"),
    [
        pytest.param([], NEWEST, 1, [0], id="single"),
        slow(["--pp-size", 2], NEWEST, 1, [1], id="pipeline"),
        slow(["--tp-size", 2], NEWEST, 1, [0, 1], id="tensor"),
        slow(["--dp-size", 2], NEWEST, 2, [0], id="replicas"),
        slow(["--tp-size", 2, "--attn-dp-size", 2], NEWEST, 2, [0, 1], id="attention"),
        slow(BALANCED, NEWEST, 1, None, id="balancer"),
        slow([], RELEASES[0], 1, [0], id="oldest"),
    ],
)
def test_reloaded_weights_are_checked_and_users_see_nothing_of_it(
    saved, folder, tmp_path, arguments, release, replicas, ranks
):
    (home, expert), model = saved, trained_model(FAMILY)
    options = {"folder": folder, "release": release, "tokenizer": True}
    with (
        running_agent(folder, env=EAGER_AGENT) as agent,
        launched(tmp_path, home / "good", *arguments, "--api-key", KEY, "--admin-api-key", KEY, **options) as wait,
    ):
        server = wait()
        server.http.headers["Authorization"] = f"Bearer {KEY}"

        def reload(name, verdict):
            answer = server.http.post("/update_weights_from_disk", json={"model_path": str(home / name)})
            assert answer.is_success, answer.text
            eventually(lambda: agent.value("moe_check_verdict", replica="0", verdict=verdict) == 1, 180)
            wanted = find_layers(load_pretrained(str(home / name), "float32", "cpu")[0]).model.fingerprint
            eventually(lambda: [labels["checkpoint"] for labels, _ in agent.series("moe_model_info")] == [wanted])
            return latest(agent)["worst"]

        assert len(latest(agent)["replicas"]) == replicas
        report = checked("--dir", folder.root, "--against", home / "reference.npz")[1]
        assert (report["verdict"], None in report["errors"], agent.counts().sum()) == ("same", False, 0)

        def ask(number):
            prompt = prompts([4 + number % 70], number)[0]
            return prompt, server.complete(prompt, extra_key=str(number))[0]

        with users(ask) as answers:
            assert [checked("--dir", folder.root)[1]["verdict"] for _ in range(3)] == ["same"] * 3
        expected = reference_counts(model, *zip(*(answer for _, answer in answers), strict=True))
        eventually(lambda: np.array_equal(agent.counts(), expected))

        report = reload("expert", "suspect")
        assert (report["layer"], report["experts"], held(agent)) == (2, [expert], {"model_suspect"})
        assert report["ranks"] == ranks if ranks else report["ranks"]
        reload("permuted", "broken")
        assert agent.get("/api/v1/gateway").status_code == 503
        reload("good", "same")
        assert agent.get("/api/v1/gateway").status_code == 200
        assert "not finite" in reload("nan", "broken")["summary"]
        assert "failed" not in rounds(agent)
    assert "moescope:" not in server.log.read_text()


@pytest.mark.slow
def test_a_random_router_is_still_found_after_a_restart_of_the_engine_and_the_agent(saved, folder, tmp_path):
    home, options = saved[0], {"folder": folder, "tokenizer": True}

    def blamed(agent):
        eventually(lambda: held(agent) & {"model_suspect", "model_broken"}, 180)
        return latest(agent)["worst"]["layer"]

    with running_agent(folder) as agent, launched(tmp_path, home / "good", "--admin-api-key", KEY, **options) as wait:
        server, admin = wait(), {"Authorization": f"Bearer {KEY}"}
        assert latest(agent)["worst"]["verdict"] == "unknown"
        body = {"model_path": str(home / "router")}
        assert server.http.post("/update_weights_from_disk", json=body, headers=admin).is_success
        assert checked("--dir", folder.root)[0] == 1
        assert blamed(agent) == 2
    with running_agent(folder) as agent, launched(tmp_path, home / "router", **options) as wait:
        wait()
        assert blamed(agent) == 2
