"""The hook on real DeepSpeed layers."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.agent import MOESCOPE, eventually, free_port, running_agent
from tests.support.models import published
from tests.support.rigs import ROOT, in_rig

pytestmark = pytest.mark.rig


def start(name, root, *launcher, **variables):
    command = in_rig("deepspeed", "python", "-P", ROOT / "tests/support/deepspeed_runs.py", name, root)
    env = os.environ | {"PYTHONPATH": str(ROOT / "agent")} | variables
    return subprocess.Popen([*launcher, *command], env=env, stdout=subprocess.PIPE, text=True)


def result(child):
    try:
        output = child.communicate(timeout=500)[0]
    finally:
        child.kill()
    assert child.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return result(start("alone", tmp_path_factory.mktemp("exchange")))


@pytest.mark.parametrize("factor", [1.0, 1.5, 2.0])
@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_dropped_routes_are_those_that_never_reach_an_expert(alone, top_k, factor):
    run = alone[f"{top_k} {factor}"]
    assert run["counts"] == run["chosen"]
    assert run["dropped"] == (np.sum(run["chosen"], axis=1) - run["served"]).tolist()
    assert all(run["dropped"]) and run["droppable"] == [232 * top_k] * 2
    assert run["identical"]
    assert all(run["audited"]) and not any(run["invalid"])


def test_phases_times_and_parameters_are_published(alone):
    run = alone["2 1.0"]
    assert run["phase_tokens"] == [[200, 32, 0]] * 2 and all(run["step_seconds"][:2])
    routed = 2 * 16 * (16 * 16 + 16)
    assert run["parameters"] == {"total": routed + 2 * 16 * 16 + 64 * 16, "routed": routed, "lookup": 64 * 16}


def test_unused_tokens_are_neither_routed_nor_dropped(alone):
    run = alone["padded"]
    assert run["tokens"] == [25, 25] and run["counts"] == run["chosen"]
    assert run["dropped"] == [25 - served for served in run["served"]]


def test_the_dense_form_of_a_gate_gives_drops_and_entropy(alone):
    run = alone["dense"]
    assert run["dropped"] == [4 * 64 * 2 - run["served"]] != [0]
    assert run["entropy"][0] / run["entropy_weight"][0] == pytest.approx(run["mean_entropy"], abs=1e-4)


def test_a_layer_of_another_shape_shows_as_unseen(alone):
    run = alone["pyramid"]
    assert run["reports"]["unseen"]["layers"] == [2]
    assert (run["tokens"], run["scheduled"]) == ([232, 232, 0], [232] * 3)


def test_a_larger_capacity_factor_ends_the_drops_and_a_reset_restores_the_outputs(alone):
    raised, reset = alone["capacity"]["steps"]
    assert raised == {"factor": 8.0, "dropped": 0, "same": False}
    assert reset["factor"] == 1.0 and reset["dropped"] > 0 and reset["same"]
    assert alone["capacity"]["detached"]


def test_expert_parallel_ranks_add_up_and_refuse_a_capacity_factor(folder):
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    children = [start("spread", folder.root, RANK=rank, LOCAL_RANK=rank, **world) for rank in "01"]
    runs = [result(child) for child in children]
    chosen = np.array([run["chosen"] for run in runs])
    dropped = chosen.sum(axis=(0, 2)) - np.sum([run["served"] for run in runs], axis=0)
    assert np.array_equal(np.sum([run["dropped"] for run in runs], axis=0), dropped)
    for rank, run in enumerate(runs):
        by_device = chosen[rank].reshape(2, 2, 4).sum(axis=2)
        assert run["device_routes"] == by_device.tolist() and run["remote"] == by_device[:, 1 - rank].tolist()
        assert "hang" in run["reports"]["steering"]["refusals"]["capacity_factor"]
        assert run["parameters"]["routed"] == 2 * 8 * (16 * 16 + 16)
    with running_agent(folder) as agent:
        eventually(lambda: np.array_equal(agent.counts(), chosen.sum(axis=0)))


def test_moescope_run_reaches_a_program_that_never_attaches(folder):
    launcher = [*MOESCOPE, "run", "--dir", str(folder.root), "--listen", "127.0.0.1:0", "--"]
    run = result(start("unchanged", folder.root, *launcher))
    (state,) = published(folder)
    assert state.identity.kind == "deepspeed" and state.totals.counts.tolist() == run["chosen"]
    assert run["unwrapped"]
