import time

import numpy as np
import pytest
import torch

from moescope.hook.steering.router import Steering
from moescope.routing.measures import elbi
from moescope_rebalance import temperature
from tests.support.control import closed_loop, outputs, scale_routers
from tests.support.models import tiny_model


def learn(loop):
    loop.until(lambda: loop.engine.health.baseline.tally.tokens.max() > 4096)


def mean_elbi(loop, steps=8):
    start = loop.engine.totals()
    loop.step(steps)
    return elbi((loop.engine.totals() - start).counts).mean()


@pytest.mark.parametrize("profile", ["adaptive", "fixed"])
def test_by_default_nothing_that_changes_outputs_is_applied(profile, folder):
    with closed_loop(folder, profile=profile) as loop:
        learn(loop)
        scale_routers(loop.model, 3)
        faulty = outputs(loop.model)
        loop.until(lambda: loop.metric("moe_action_recommended", "tau"))
        loop.step(10)
        assert "rebalance --tau auto" in str(loop.status.recommendations)
        assert not list(folder.agent.glob("*.orders"))
        assert torch.equal(outputs(loop.model), faulty)


@pytest.mark.parametrize("profile", ["adaptive", "fixed"])
def test_doubled_router_weights_are_undone_and_tau_goes_with_the_fault(profile, folder):
    with closed_loop(folder, auto="tau", profile=profile, conditions={"entropy_nats": 1.9}) as loop:
        learn(loop)
        healthy = outputs(loop.model)
        scale_routers(loop.model, 2)
        loop.until(lambda: loop.journal("verified"))
        np.testing.assert_allclose(loop.tuning.tau, 2, rtol=0.1)
        loop.until(lambda: "entropy_shift" not in loop.conditions)
        scale_routers(loop.model, 0.5)
        loop.until(lambda: torch.equal(outputs(loop.model), healthy) and not loop.status.in_force)
        assert not loop.journal("rolled_back")


def test_a_large_fault_in_one_layer_is_mended_there_in_limited_steps(folder):
    with closed_loop(folder, auto="tau", controller={"tau_step": 2, "restore_budget": 1}) as loop:
        learn(loop)
        scale_routers(loop.model, 3.5, slice(2, 3))
        loop.until(lambda: len(loop.journal("verified")) == 2)
        assert loop.journal("applied")[-1].startswith("tau 2 in layer 2")
        np.testing.assert_allclose(loop.tuning.tau, [1, 1, 3.5], rtol=0.15)


def test_a_temperature_beyond_its_budget_is_not_applied(folder):
    with closed_loop(folder, auto="tau", controller={"restore_budget": 0.01}) as loop:
        learn(loop)
        scale_routers(loop.model, 2)
        loop.until(lambda: loop.metric("moe_controller_at_budget"))
        assert "beyond its budget" in loop.journal("stopped")[0]
        assert not loop.journal("applied")


def test_the_bias_stops_at_its_budget_and_says_so(folder):
    with closed_loop(folder, auto="bias", profile="fixed", controller={"budget": 0.03, "review_seconds": 3}) as loop:
        before = mean_elbi(loop)
        loop.until(lambda: loop.journal("stopped"))
        assert "reached its budget" in loop.journal("stopped")[0]
        assert "reached its budget" in str(loop.status.recommendations)
        assert 0.015 < loop.metric("moe_router_weight_moved_ratio") <= 0.03
        assert loop.metric("moe_controller_at_budget")
        assert abs(loop.tuning.bias).max() <= 0.4
        assert mean_elbi(loop, 16) > before + 0.02

        loop.configure({"budget": 0.01, "review_seconds": 1})
        loop.until(lambda: loop.metric("moe_router_weight_moved_ratio") <= 0.01)


def test_an_action_without_its_predicted_effect_is_rolled_back(folder, monkeypatch):
    monkeypatch.setattr(Steering, "shape", lambda self, row, logits: (logits, logits))
    with closed_loop(folder, auto="bias", profile="fixed", controller={"budget": 0.1}) as loop:
        loop.until(lambda: loop.journal("rolled_back") and not loop.status.pending)
        assert loop.metric("moe_actions_total", "bias", "rolled_back") == 1
        loop.step(20)
        assert (len(loop.journal("applied")), loop.status.in_force) == (1, [])


def test_freeze_stops_automation_and_outlasts_the_agent(folder):
    with closed_loop(folder, auto="bias", profile="fixed") as loop:
        loop.control.freeze(True)
        loop.start_agent()
        loop.step()
        loop.until(lambda: loop.status.recommendations)
        loop.step(10)
        assert "frozen" in str(loop.status.recommendations)
        assert not list(folder.agent.glob("*.orders"))
        loop.control.freeze(False)
        loop.until(lambda: loop.journal("verified"))


def test_the_controller_leaves_alone_what_a_person_has_set(folder):
    with closed_loop(folder, auto="tau") as loop:
        learn(loop)
        loop.do(tau=0.4)
        loop.until(lambda: loop.status.recommendations)
        loop.step(10)
        assert "set by hand" in str(loop.status.recommendations)
        assert loop.journal("applied") == ["tau 0.4 in all layers"]


@pytest.mark.parametrize("end", ["auto removed", "agent stopped", "agent restarted", "agent silent", "reset"])
def test_an_automatic_change_ends_with_its_mandate(end, folder):
    with closed_loop(folder, auto="bias", profile="fixed", controller={"lease_seconds": 2}) as loop:
        plain = outputs(loop.model)
        loop.until(lambda: loop.journal("verified") and not torch.equal(outputs(loop.model), plain))
        if end == "auto removed":
            loop.configure(auto="")
        elif end == "agent stopped":
            loop.control.close()
        elif end == "agent restarted":
            loop.start_agent()
        elif end == "reset":
            loop.ask(reset=True)
        if end not in ("agent silent", "agent stopped"):
            loop.tick()
        deadline = time.monotonic() + 60
        while not torch.equal(outputs(loop.model), plain):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_an_undersized_cache_grows_by_default_within_its_maximum(folder):
    with closed_loop(folder, attach={"cache_size": 2, "cache_max": 10}) as loop:
        plain = outputs(loop.model)
        loop.until(lambda: loop.journal("stopped"))
        assert loop.handle.cache.size == 10
        assert "beyond its maximum" in loop.journal("stopped")[0]
        assert torch.equal(outputs(loop.model), plain)
        loop.do(reset=True)
        assert loop.handle.cache.size == 2


def test_a_fault_that_returns_during_a_withdrawal_leaves_no_healthy_model_steered(folder):
    with closed_loop(folder, auto="tau", controller={"pause_seconds": 3600}) as loop:
        learn(loop)
        healthy = outputs(loop.model)
        scale_routers(loop.model, 2)
        loop.until(lambda: loop.journal("verified"))
        controller = loop.control.of(loop.engine).controller
        scale_routers(loop.model, 0.5)
        loop.until(lambda: controller.job.running)
        scale_routers(loop.model, 2)
        loop.until(lambda: not controller.job.running)
        assert loop.status.in_force
        scale_routers(loop.model, 0.5)
        loop.until(lambda: loop.journal("lapsed"))
        scale_routers(loop.model, 2)  # Nothing verifies a withdrawal, so this cannot roll it back.
        loop.step(8)
        scale_routers(loop.model, 0.5)
        loop.until(lambda: torch.equal(outputs(loop.model), healthy) and not loop.status.in_force)
        assert not loop.journal("rolled_back")


def test_an_automatic_temperature_goes_through_the_guard_too(folder, monkeypatch):
    monkeypatch.setattr(temperature, "HARMFUL_LOSS", -1)
    with closed_loop(folder, tiny_model("deepseek_v3", n_group=1), auto="tau") as loop:
        learn(loop)
        scale_routers(loop.model, 3)
        loop.until(lambda: loop.journal("stopped"))
        assert "selects with a correction" in loop.journal("stopped")[0] and not loop.journal("applied")
