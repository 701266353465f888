import json
import time

import numpy as np
import pytest
import torch

from moescope.errors import MoescopeError
from moescope.formats.bias import bias_document
from tests.support.control import closed_loop, outputs, scale_routers, uneven_model
from tests.support.models import tiny_model


@pytest.fixture
def loop(folder):
    with closed_loop(folder) as loop:
        loop.plain = outputs(loop.model)
        loop.step(4)
        yield loop


def test_tau_is_measured_and_reset_restores_the_outputs_exactly(loop):
    job = loop.do(tau=0.5)
    assert "Acknowledged by 1 of 1 rank" in job.lines[0]
    assert "cannot balance load" in job.lines[1]
    assert job.figures["after"]["entropy"] < job.figures["before"]["entropy"] - 0.2
    assert not torch.equal(outputs(loop.model), loop.plain)
    assert loop.metric("moe_router_temperature", "min") == 0.5
    assert loop.metric("moe_actions_total", "tau", "applied") == 1
    assert loop.do(reset=True).state == "done"
    assert torch.equal(outputs(loop.model), loop.plain)
    assert loop.status.in_force == []


def test_too_few_tokens_to_compare_are_pointed_out(folder):
    with closed_loop(folder) as loop:
        loop.step()
        job = loop.do(cooldown=True)
        assert "too few to compare" in job.lines[-1]


def test_an_idle_engine_is_pending_until_its_next_step(loop):
    job = loop.ask(tau=2)
    for _ in range(3):
        time.sleep(0.1)
        loop.tick()
    assert (job.state, job.lines, loop.status.in_force) == ("pending", [], [])
    assert "tau 2" in loop.status.pending
    assert loop.metric("moe_router_temperature", "max") == 1
    loop.until(lambda: loop.status.in_force)
    assert loop.status.pending is None


def test_tau_says_so_when_the_complaint_is_load(folder):
    with closed_loop(folder, profile="fixed") as loop:
        loop.until(lambda: "expert_imbalance" in loop.conditions)
        assert "The complaint is load" in loop.do(tau=0.95).lines[1]
        assert "rebalance --bias" in str(loop.status.recommendations)


def test_a_dry_run_predicts_and_changes_nothing(loop):
    # Only the first layer's input is the same with and without the change.
    change = {"bias_document": bias_document(loop.engine.model, np.eye(3, 16) * 3), "tau": 1.5, "layers": [0]}
    dry = loop.do(**change, dry_run=True).figures
    assert torch.equal(outputs(loop.model), loop.plain)
    assert loop.status.journal == []
    assert 0 < dry["predicted"]["moved"] < 0.5
    real = loop.do(**change).figures
    for signal, tolerance in (("elbi", 0.07), ("entropy", 0.04)):
        assert abs(dry["predicted"][signal] - dry["now"][signal]) > tolerance
        assert real["after"][signal] == pytest.approx(dry["predicted"][signal], abs=tolerance)


def test_a_fitted_bias_evens_the_load_within_its_bound(loop):
    figures = loop.do(bias=0.5).figures
    assert figures["after"]["elbi"] > figures["before"]["elbi"] + 0.15
    assert abs(loop.tuning.bias).max() == 0.5


def test_tau_auto_finds_the_factor_of_the_fault(loop):
    assert "no entropy yet" in loop.do(tau="auto").error
    loop.until(lambda: loop.engine.health.judge.ready)
    scale_routers(loop.model, 3)
    loop.do(tau="auto")
    np.testing.assert_allclose(loop.tuning.tau, 3, rtol=0.12)


def test_changes_overlay_by_layer_and_lapse_on_their_own(loop):
    loop.do(tau=2, layers=[0, 1])
    loop.ask(tau=3, layers=[1, 2], ttl=1)
    assert loop.tuning.tau.tolist() == [2, 3, 3]
    loop.until(lambda: loop.journal("lapsed") and not loop.status.pending)
    assert loop.tuning.tau.tolist() == [2, 2, 1]
    loop.do(tau=1.5)
    assert [change.text for change in loop.status.in_force] == ["tau 1.5 in all layers"]


def test_a_persons_change_and_the_journal_outlast_both_sides(loop):
    loop.do(tau=2)
    hot = outputs(loop.model)
    loop.control.close()
    loop.start_agent()
    loop.attach()
    assert torch.equal(outputs(loop.model), loop.plain)
    loop.until(lambda: torch.equal(outputs(loop.model), hot))
    assert loop.journal("applied") == ["tau 2 in all layers"]


def test_another_checkpoint_does_not_inherit_a_change(loop):
    loop.do(tau=2)
    other = uneven_model()
    scale_routers(other, 1.1)
    plain = outputs(other)
    loop.attach(other)
    time.sleep(0.3)
    loop.step(2)
    assert "another checkpoint" in loop.journal("lapsed")[0]
    assert torch.equal(outputs(other), plain)


def test_the_baseline_does_not_learn_from_steering(loop):
    loop.do(tau=1.05)
    loop.step(30)
    assert loop.engine.health.baseline.tally.tokens.max() <= 256 * 5


def test_the_hook_pauses_and_resumes(loop):
    loop.do(paused=True)
    tokens = loop.engine.totals().tokens[0]
    loop.step(2)
    assert (loop.engine.totals().tokens[0], loop.metric("moe_hook_paused")) == (tokens, 1)
    assert "paused" in loop.do(tau=2, dry_run=True).error
    loop.do(paused=False)
    assert (loop.engine.totals().tokens[0] > tokens, loop.status.in_force) == (True, [])


def test_an_action_that_raises_in_the_engine_fails_and_the_old_settings_stay(folder, monkeypatch):
    with closed_loop(folder, attach={"cache_size": 2, "cache_max": 8}, controller={"frozen": True}) as loop:
        loop.do(tau=2)
        before = outputs(loop.model)
        monkeypatch.setattr(loop.handle.cache, "resize", lambda size: 1 / 0)
        job = loop.do(tau=3, cache_size=4)
        assert (job.state, "ZeroDivisionError" in job.error) == ("failed", True)
        assert loop.metric("moe_actions_total", "cache_size", "failed") == 1
        loop.step(2)
        assert torch.equal(outputs(loop.model), before)
        assert (loop.status.pending, loop.tuning.tau.tolist()) == (None, [2, 2, 2])


def test_temperature_is_tried_dry_on_a_corrected_router(folder):
    model = tiny_model("deepseek_v3", n_group=1)
    with closed_loop(folder, model) as loop:
        plain = outputs(model)
        assert "add --force" in loop.do(tau=8).error
        assert torch.equal(outputs(model), plain)
        assert "Tried first" in loop.do(tau=0.98).lines[0]
        assert loop.do(tau=8, force=True).state == "done"


@pytest.mark.parametrize("value", [float("nan"), 0, -1, 1e9, float("inf")])
def test_values_out_of_range_are_refused_with_the_range(value, folder):
    with closed_loop(folder) as loop:
        for name, allowed in {"tau": "0.1 to 10", "bias": "0.001 to 3", "capacity_factor": "0.1 to 64"}.items():
            with pytest.raises(MoescopeError, match=allowed):
                loop.ask(**{name: value})
        with pytest.raises(MoescopeError, match="1 to 2592000 seconds"):
            loop.ask(tau=2, ttl=value)
        assert not list(folder.agent.glob("*.orders"))


def test_what_the_engine_cannot_do_is_refused_with_the_reason(loop):
    for request, reason in [
        ({"cache_size": 4}, "MOESCOPE_CACHE_SIZE"),
        ({"capacity_factor": 2}, "never drops"),
        ({"tau": 2, "layers": [9]}, "0 to 2"),
        ({"tau": 2, "reset": True}, "--reset alone"),
        ({"bias_document": {"bias": 1}}, "not a bias file"),
    ]:
        with pytest.raises(MoescopeError, match=reason):
            loop.ask(**request)
    assert 0 < loop.do(cache_size=4, dry_run=True).figures["predicted"]["cache_miss"] < 0.75
    loop.handle.detach()
    loop.tick()
    with pytest.raises(MoescopeError, match="not running"):
        loop.ask(tau=2)


def test_a_bias_file_must_fit_the_checkpoint(loop):
    document = bias_document(loop.engine.model, np.eye(3, 16))
    with pytest.raises(MoescopeError, match="another checkpoint"):
        loop.ask(bias_document=document | {"checkpoint": "other"})
    with pytest.raises(MoescopeError, match="to 3"):
        loop.ask(bias_document=bias_document(loop.engine.model, np.eye(3, 16) * 9))
    loop.do(bias_document=document | {"checkpoint": "other"}, force=True)
    np.testing.assert_array_equal(loop.tuning.bias, np.eye(3, 16))


def test_standing_settings_follow_the_config(loop, tmp_path):
    path = tmp_path / "bias.json"
    path.write_text(json.dumps(bias_document(loop.engine.model, np.eye(3, 16))))
    loop.configure({"tau": 2, "bias_file": path})
    loop.until(lambda: len(loop.status.in_force) == 2)
    standing = outputs(loop.model)
    loop.do(tau=3)
    assert "only the config has tau 2" in loop.do(reset=True).lines[0]
    assert torch.equal(outputs(loop.model), standing)
    loop.configure({"bias_file": tmp_path / "missing.json"})
    loop.until(lambda: torch.equal(outputs(loop.model), loop.plain))
    assert "missing.json" in loop.journal("failed")[0]
