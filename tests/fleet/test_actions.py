"""Each kind of action through `rebalance --all`, on real models under the hook."""

import copy

import pytest
import torch

import moescope
from tests.support.agent import eventually
from tests.support.busy import random_prompts, repeating
from tests.support.control import uneven_model
from tests.support.fleet import fleet_of, rebalance_all

pytestmark = pytest.mark.slow


def serving_pod(fleet, slot, model):
    pod, model = fleet.agent(slot, controller={"frozen": True}), copy.deepcopy(model)
    pod.stack.enter_context(moescope.attach(model, pod.folder.root, cache_size=16))
    pod.stack.enter_context(repeating(random_prompts(model), pause=0.1))
    eventually(lambda: pod.get("/api/v1/baseline").json().get("state") == "ready")
    return pod


def in_force(pods):
    """Once it is the same in each."""

    def agreed():
        changes = [pod.card["in_force"] for pod in pods]
        return changes == changes[:1] * len(pods) and changes

    return eventually(agreed)[0]


def test_every_pod_gets_the_same_values_and_so_does_a_later_one(tmp_path):
    torch.manual_seed(0)
    model = uneven_model()
    with fleet_of(tmp_path, 3) as fleet:
        pods = [serving_pod(fleet, slot, model) for slot in range(2)]

        def run(*arguments):
            return rebalance_all("--dir", pods[0].folder.root, "--skip-unreachable", *arguments)

        status, text = run("--bias", 0.2, "--dry-run")
        assert status == 0 and "predicted" in text and in_force(pods) == []
        status, text = run("--cache-size", 2)
        assert status == 2 and "cache" in text and eventually(lambda: in_force(pods) == [])
        for arguments in (
            ("--bias", 0.2, "--layers", 1),
            ("--tau", "auto", "--ttl", "1h"),
            ("--pause",),
            ("--resume",),
        ):
            assert run(*arguments)[0] == 3  # The third address has no agent yet.
            assert ("the hook paused" in in_force(pods)) == (arguments == ("--pause",))

        pods.append(serving_pod(fleet, 2, model))
        eventually(lambda: len(in_force(pods)) == 2)
        first, *others = (pod.get("/api/v1/control/bias").json()["bias"] for pod in pods)
        assert others == [first] * 2 and any(first[1]) and not any(first[0])
        assert run("--reset")[0] == 0 and in_force(pods) == []
