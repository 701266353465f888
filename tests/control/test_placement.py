"""Live placement, from the agent's loop to every rank. The engines' own balancers have tests beside their plugins."""

import numpy as np
import pytest

from moescope.api.check import CheckReport, CheckStatus
from moescope.api.control import Author, Request
from moescope.api.placement import PlacementRequest
from moescope.control.placement import planning
from moescope.errors import MoescopeError
from moescope.exchange.placement import PlacementOrder, order_path, write_order
from moescope.hook.placement import orders
from tests.support.balanced_engine import EXPERTS, START, balanced_engine
from tests.support.control import closed_loop

EVEN = [[*range(0, EXPERTS, 4), *range(3, EXPERTS, 4), *range(1, EXPERTS, 4), *range(2, EXPERTS, 4)]] * 2
AUTO = {"auto": ["placement"], "window_seconds": 1, "controller": {"review_seconds": 1, "lease_seconds": 2}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(orders, "_POLL_SECONDS", 0.02)


def place(engine, slots=EVEN):
    job = engine.agent.placer.start(PlacementRequest(slots), Author("me"))
    engine.until(lambda: not job.running)
    return job


def test_ranks_in_two_pods_move_at_one_step_and_a_reset_hands_back(tmp_path):
    with balanced_engine(tmp_path) as engine:
        agent, (first, second) = engine.agent, engine.ranks
        engine.until(lambda: engine.steps > 64)
        assert engine.sources == ["", ""] and not first.moves  # Nothing happens unasked.
        with pytest.raises(MoescopeError, match="rank 0 of this engine is not here"):
            engine.other_agent.placer.start(PlacementRequest(EVEN), Author())

        job = place(engine)
        assert job.state == "done" and first.moves == second.moves and [slots for _, slots in first.moves] == [EVEN]
        assert job.lines[0] == "The engine has moved 16 experts to other GPUs."
        assert agent.journal("verified") and "`check.enabled` is off" in job.lines[2]
        (in_force,) = agent.control.describe(agent.monitor.find()).in_force
        assert (in_force.action, in_force.source) == ("placement", "manual")

        agent.control.close()
        agent = engine.agent = type(agent)(agent.folder, {})
        engine.step()
        assert engine.sources == ["manual"] * 2
        assert "own policy" in agent.control.submit(agent.monitor.find(), Request(reset=True)).lines[-1]
        assert agent.control.describe(agent.monitor.find()).pending.startswith("a return to the engine's own")
        engine.until(lambda: engine.sources == ["", ""] and not agent.placer.pending)
        assert len(first.moves) == 1


def test_the_loop_moves_once_for_steady_traffic_again_when_it_shifts_and_lapses_with_its_agent(tmp_path):
    with balanced_engine(tmp_path, **AUTO) as engine:
        agent, (first, second) = engine.agent, engine.ranks
        engine.until(lambda: agent.placer.stopped)
        assert len(first.moves) == 1 and len(agent.journal("verified")) == 1 and engine.sources == ["automatic"] * 2

        engine.popularity = np.where(np.isin(range(EXPERTS), first.moves[0][1][0][: EXPERTS // 2]), 3.0, 1.0)
        engine.until(lambda: len(agent.journal("verified")) == 2)
        assert first.moves == second.moves

        agent.alive = False
        engine.until(lambda: engine.sources == ["", ""])


def test_a_planner_that_fails_hands_back_to_the_engines_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(planning.sys, "executable", "/bin/false")
    with balanced_engine(tmp_path, **AUTO) as engine:
        engine.until(lambda: engine.agent.placer.stopped)
        assert engine.agent.placer.stopped == "the planner failed: it ended with status 1"
        engine.until(lambda: engine.sources == ["", ""])
        assert not engine.ranks[0].moves


def test_a_failure_in_the_hook_hands_back_on_every_rank(tmp_path):
    with balanced_engine(tmp_path) as engine:
        for rank in engine.ranks:
            rank.error = TypeError("another signature")
        job = place(engine)
        assert job.state == "failed" and "TypeError: another signature" in job.error and engine.sources == ["", ""]
        assert engine.agent.journal("failed") == [job.error]


def test_no_rank_moves_if_one_does_not_vote(tmp_path):
    with balanced_engine(tmp_path) as engine:
        engine.ranks[1].orders.close()
        assert "could not agree" in place(engine).error
        assert engine.sources == ["", ""] and not engine.ranks[0].moves


def test_a_table_that_would_lose_an_expert_is_refused_by_the_agent_and_by_the_hook(tmp_path):
    with balanced_engine(tmp_path) as engine:
        lossy = np.minimum(START.slots, EXPERTS - 2)
        for slots in (lossy.tolist(), EVEN[:1], [[0], [0, 1]], [[1 << 70]], []):
            with pytest.raises(MoescopeError, match="placement"):
                engine.agent.placer.start(PlacementRequest(slots), Author())
        place(engine)
        recorder = engine.ranks[0].recorder
        write_order(order_path(recorder.folder, recorder.instance), PlacementOrder("lossy", "manual", lossy))
        engine.until(lambda: engine.sources == ["", ""])
        assert "must hold experts 0 to 15" in recorder.reports.balancer.error and len(engine.ranks[1].moves) == 1


def test_an_order_that_other_users_could_have_written_is_ignored(tmp_path):
    with balanced_engine(tmp_path) as engine:
        engine.agent.folder.agent.chmod(0o777)
        assert "other users can write" in place(engine).error and not engine.ranks[0].moves


def test_a_failed_check_after_the_move_fails_the_request_and_holds_the_loop_back(tmp_path, monkeypatch):
    with balanced_engine(tmp_path, check={"enabled": True}) as engine:
        checker = engine.agent.control.of(engine.agent.monitor.find()).checker
        broken = CheckStatus(CheckReport("broken", "Layer 1 differs."), [], 0, "", False, False, "")
        monkeypatch.setattr(checker, "ask", lambda: monkeypatch.setattr(checker, "describe", lambda: broken))
        assert not engine.agent.placer.held_back
        job = place(engine)
        assert job.state == "failed" and job.lines[-1] == "The model is broken after the move: Layer 1 differs."
        assert "at fault" in engine.agent.placer.held_back


def test_an_engine_without_a_balancer_is_refused_with_the_flag(folder):
    with closed_loop(folder) as loop, pytest.raises(MoescopeError, match="--enable-eplb"):
        loop.control.of(loop.engine).placer.start(PlacementRequest(EVEN), Author())
