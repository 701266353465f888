"""`rebalance plan --apply` through vLLM's real EplbState, on two ranks that each own tokens."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.agent import eventually, free_port, running_agent
from tests.support.control import rebalance
from tests.support.models import published
from tests.support.rigs import process_group
from tests.support.vllm import EACH_RIG, environment, in_vllm

TWO_INTERVALS = 2 * 200 * 64  # in tokens of a rank


@pytest.mark.rig
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("rig", EACH_RIG)
def test_both_ranks_take_the_plan_at_one_step_and_keep_it_until_a_reset(tmp_path, folder, rig, mode):
    script = "python", "-P", Path(__file__).with_name("vllm_balancer.py"), tmp_path, free_port()
    logs, variables = [tmp_path / f"{rank}.log" for rank in range(2)], environment(tmp_path, folder, rig)
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(process_group(in_vllm(rig, *script, rank, mode), log, variables))
            for rank, log in enumerate(logs)
        ]
        stack.enter_context(running_agent(folder))

        def first():
            if any(rank.poll() is not None for rank in ranks):
                raise RuntimeError("\n".join(log.read_text()[-3000:] for log in logs))
            (state,) = [state for state in published(folder) if state.identity.rank == 0] or [None]
            assert state and state.reports.balancer and not state.reports.balancer.refusal
            return state

        def serve():
            tokens = eventually(first, 200).totals.tokens[0]
            eventually(lambda: first().totals.tokens[0] > tokens + TWO_INTERVALS)

        serve()
        run = rebalance("plan", "--apply", "--dir", folder.root, "--json")
        assert first() and run.returncode == 0, run.stderr
        answer, planned = json.loads(run.stdout), first().placement.slots.tolist()
        assert answer["unseen_balancedness"] > answer["unseen_before"] + 0.1
        assert f"moved {answer['moves']} experts" in answer["job"]["lines"][0]
        (tmp_path / "scheduled").touch()
        serve()
        assert rebalance("--reset", "--dir", folder.root).returncode == 0
        eventually(lambda: first().placement.slots.tolist() != planned)
        (tmp_path / "stop").touch()
        assert [rank.wait(60) for rank in ranks] == [0, 0], logs[0].read_text()[-3000:]

    history, others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert history == others
    held = [(served, draft) for source, served, draft in history if source == "manual"]
    arrived = [served for served, _ in held].index(planned)
    assert (arrived > 0) == (mode == "async")
    assert all(served == planned for served, _ in held[arrived:])
    # The order leaves the draft model alone, and vLLM's own policy goes on balancing it.
    assert held[arrived][1] == [(np.arange(18) % 16).tolist()] != held[-1][1]
