"""Conditions that compare with a limit, in both profiles, and the judge on any input."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from moescope.health.judge import ABSENT_WINDOWS, Judge
from moescope.health.verdict import numbers
from moescope.routing.model import Model
from moescope.routing.tally import Tally
from moescope.settings.conditions import ConditionSettings
from tests.support.traffic import Router, collapsed, judged

MODEL = Model("test", (3, 4, 5, 6), 8, 2)
TOKENS = 2048


def block(load=(1,) * 8, devices=None, **shares):
    """A window's worth. `shares` are per token; `devices` are shares of the routes."""
    counts = np.broadcast_to(2 * TOKENS * np.array(load) / np.sum(load), (4, 8))
    sums = {name: np.broadcast_to(TOKENS * np.array(share), 4) for name, share in ({"tokens": 1} | shares).items()}
    tally = replace(Tally.zeros(4, 8), counts=counts, **sums)
    return tally.on_devices(2 * TOKENS * np.broadcast_to(devices, (4, 2))) if devices else tally


def held(profile, *blocks, **limits):
    judge = Judge(MODEL, profile, ConditionSettings(**limits))
    for tally in blocks:
        judge.feed(tally)
    return {verdict.condition: verdict for verdict in judge.verdicts}


@pytest.mark.parametrize(
    ("condition", "profiles", "within", "beyond"),
    [
        ("device_imbalance", "adaptive fixed", block(devices=(0.64, 0.36)), block(devices=(0.66, 0.34))),
        ("overflow", "adaptive fixed", block(dropped=0.04, droppable=1), block(dropped=0.06, droppable=1)),
        (
            "cache_misses",
            "adaptive fixed",
            block(cache_misses=(0.16, 0, 0, 0), cache_lookups=1),
            block(cache_misses=0.06, cache_lookups=1),
        ),
        (
            "cross_device_share",
            "adaptive",
            block(devices=(0.5, 0.5), remote=0.55, located=1),
            block(devices=(0.5, 0.5), remote=0.65, located=1),
        ),
        ("cross_device_share", "fixed", block(remote=0.39, located=1), block(remote=0.41, located=1)),
        ("overflow", "fixed", block(step_overflow=0.04, step_routes=1), block(step_overflow=0.06, step_routes=1)),
        ("expert_imbalance", "fixed", block((1.29, 0.71) * 4), block((1.31, 0.69) * 4)),
        ("hot_expert", "fixed", block((4, *[1] * 7)), block((4.4, *[1] * 7))),
        (
            "entropy_shift",
            "fixed",
            block(entropy=2.11, entropy_weight=1, sampled=0.1),
            block(entropy=2.07, entropy_weight=1, sampled=0.1),
        ),
    ],
)
def test_each_limit_is_where_the_docs_say(condition, profiles, within, beyond):
    for profile in profiles.split():
        assert condition not in held(profile, within)
        verdict = held(profile, beyond)[condition]
        assert (verdict.severity, verdict.layers) == ("warning", MODEL.layers)
    if profiles == "fixed":
        assert held("adaptive", beyond) == {}


@pytest.mark.parametrize("profile", ["adaptive", "fixed"])
def test_device_imbalance_calls_the_controller_only_below_the_lower_limit(profile):
    mild, bad = (held(profile, block(devices=(busy, 1 - busy)))["device_imbalance"] for busy in (0.66, 0.69))
    assert (mild.value, mild.threshold, mild.actionable) == (pytest.approx(0.68), 0.7, False)
    assert bad.actionable


def test_one_layer_warns_of_its_devices_only_if_it_is_far_out():
    assert held("adaptive", block(devices=[(0.7, 0.3), *[(0.5, 0.5)] * 3])) == {}
    assert held("adaptive", block(devices=[(0.9, 0.1), *[(0.5, 0.5)] * 3]))["device_imbalance"].layers == (3,)


def test_a_value_that_hovers_at_its_limit_does_not_flap():
    above, just_below, well_below = (block(dropped=share, droppable=1) for share in (0.051, 0.049, 0.04))
    assert "overflow" in held("adaptive", above, just_below)
    assert held("adaptive", above, well_below) == {}
    assert held("adaptive", above, confirm_tokens=2 * TOKENS) == {}
    assert held("adaptive", above, overflow=0.06) == {}


def test_chance_alone_does_not_make_many_experts_uneven():
    counts = np.random.default_rng(0).multinomial(TOKENS, np.full(256, 1 / 256), 1)
    judge = Judge(Model("even", (0,), 256, 1), "fixed", ConditionSettings())
    judge.feed(replace(Tally.zeros(1, 256), counts=counts, tokens=np.array([TOKENS])))
    assert (judge.judged, judge.verdicts) == (True, [])


def test_the_fixed_profile_also_sees_a_collapse_and_does_not_learn_from_it():
    prose = Router(4, 32, 4).traffic(4096)
    *_, (_, judge) = judged(prose + collapsed(prose + prose), profile="fixed")
    assert judge.verdicts[0].condition == "router_collapse"
    assert 2048 <= judge.baseline.tally.tokens.max() <= 4096


def test_steered_tokens_are_judged_but_not_learned():
    router = Router(4, 32, 4)
    *_, (_, judge) = judged(router.traffic(4096))
    for tally in router.traffic(8192, kind=1).blocks(256):
        judge.feed(tally, steered=True)
    assert judge.baseline.tally.tokens.tolist() == [4096] * 4
    assert [verdict.condition for verdict in judge.verdicts] == ["drift"]


def test_a_layer_that_is_gone_takes_its_verdict_along():
    rest = replace(block(tokens=(0, 1, 1, 1)), counts=block().counts * np.array([0, 1, 1, 1])[:, None])
    dropping = block(dropped=(0.5, 0, 0, 0), droppable=1)
    assert held("adaptive", dropping, rest)["overflow"].layers == (3,)
    assert held("adaptive", dropping, *[rest] * (ABSENT_WINDOWS + 1)) == {}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(["adaptive", "fixed"]), st.integers(1, 3), st.integers(1, 9), st.integers(0, 2**32))
def test_any_blocks_give_verdicts_that_fit_in_json(profile, layers, experts, seed):
    random = np.random.default_rng(seed)
    top_k = int(random.integers(1, experts + 1))
    judge = Judge(Model("odd", tuple(range(layers)), experts, top_k), profile, ConditionSettings())
    for _ in range(12):
        tokens = random.choice([0, 1, 300, 2048, 10**12], layers)
        counts = random.multinomial(tokens * random.choice([0, top_k, top_k]), random.dirichlet([0.1] * experts))
        known = {name: tokens * random.integers(2) for name in ("inputs", "entropy_weight", "sampled", "located")}
        parts = {name: tokens * random.choice([0, 0.3]) for name in ("distinct", "entropy", "nonfinite", "remote")}
        tally = replace(Tally.zeros(layers, experts), counts=counts, tokens=tokens, **known, **parts)
        judge.feed(tally.on_devices(counts[:, : random.integers(4)]))
        assert all("nan" not in verdict.summary for verdict in judge.verdicts)
        json.dumps([asdict(verdict) for verdict in judge.verdicts], allow_nan=False)


@pytest.mark.parametrize("bad", [{"window_tokens": 0}, {"overflow": 2}, {"elbi": float("nan")}, {"elbl": 0.7}])
def test_bad_thresholds_are_refused(bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        ConditionSettings(**bad)


def test_long_lists_are_abridged():
    assert numbers("layer", [7]) == "layer 7"
    assert numbers("expert", [0, 1, 2, 5, 7, 8, 10], most=2) == "experts 0-2, 5 and 3 more"
