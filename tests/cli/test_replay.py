import numpy as np
import pytest

from tests.support.agent import eventually, running_agent
from tests.support.commands import moescope, refusal


def trace(path, ids):
    np.savez(path, ids=ids, num_experts=16, layer_ids=[1, 2, 5])
    return path


def healthy(tokens, seed=0):
    return np.random.default_rng(seed).random((tokens, 3, 16)).argsort()[:, :, :2]


@pytest.mark.parametrize("step_tokens", [1, 512])
def test_traces_arrive_whole_and_in_order_also_before_the_agent_starts(folder, tmp_path, step_tokens):
    first, second = healthy(4096), healthy(4096, seed=1)
    second[:, 2] = 3, 4
    for name, ids in (("first", first), ("second", second)):
        path = trace(tmp_path / f"{name}.npz", ids)
        assert moescope("replay", path, "--dir", folder.root, "--step-tokens", step_tokens).status == 0
    both = np.concatenate([first, second])
    with running_agent(folder) as agent:
        np.testing.assert_array_equal(agent.counts(), [np.bincount(both[:, row].ravel()) for row in range(3)])
        assert eventually(lambda: agent.value("moe_condition", condition="router_collapse"))
        assert agent.value("moe_tokens_total", layer="5", engine="replay") == 8192


def test_a_trace_that_is_damaged_at_its_end_publishes_nothing(folder, tmp_path):
    ids = healthy(100_000)
    ids[-1, 0, 0] = 99
    assert "99" in refusal("replay", trace(tmp_path / "bad.npz", ids), "--dir", folder.root)
    assert not folder.root.exists()
