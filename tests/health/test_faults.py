"""Faults are seen within 4,096 tokens, named, never learned, and resolve when they end."""

import numpy as np
import pytest

from moescope.health.baseline import Baseline
from tests.support.fault_trials import LIMIT, faults_of, trial
from tests.support.traffic import (
    Router,
    alarms,
    coldest_first,
    collapsed,
    cycled,
    heated,
    history,
    judged,
    read_trace,
    silenced,
    with_nan,
)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def router():
    return Router(8, 32, 4)


def final(stream, **options):
    *_, (_, judge) = judged(stream, **options)
    return alarms(judge.verdicts)


def span(found, condition):
    held = [at for at, verdict in found if verdict.condition == condition]
    return held[0], held[-1]


@pytest.mark.parametrize("name", ["granite-code", "granite-english", "granite-chinese", "esft-lite-law"])
def test_faults_in_real_traces(test_data, name, random):
    stream = read_trace(test_data / "traces" / f"{name}.npz")
    for fault in faults_of(stream):
        assert (outcome := trial(stream, fault, random, 256)).passed, (fault, outcome)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((8, 8, 1), 256), ((2, 8, 2), 7), ((4, 16, 4), 1000), ((4, 64, 1), 100), ((4, 256, 8), 512), ((61, 32, 2), 255)],
)
def test_faults_in_other_models_at_any_step_size(shape, block, random):
    stream = Router(*shape).traffic(6000)
    for fault in faults_of(stream):
        assert (outcome := trial(stream, fault, random, block)).passed, (fault, outcome)


@pytest.mark.parametrize("layers", [slice(None), slice(5, 6)])
@pytest.mark.parametrize("healthy", [0, 4100])
def test_nan_logits_are_critical(router, layers, healthy):
    prose = router.traffic(4100)
    found = history(prose[:healthy] + with_nan(prose, layers) + prose)
    first, last = span(found, "nonfinite_logits")
    assert 0 < first - healthy <= 256
    assert 0 < last - healthy - 4100 < 1024
    assert {(verdict.severity, verdict.layers) for _, verdict in found} == {("critical", tuple(range(8))[layers])}


@pytest.mark.parametrize(("usual", "faulty"), [(1, 2), (1, 0.5), (0.1, 0.2), (3, 6)])
def test_scaled_logits_warn_in_flat_and_in_sharp_routers(router, usual, faulty):
    prose = router.traffic(4096, scale=usual)
    first, last = span(history(prose + router.traffic(8192, scale=faulty) + prose), "entropy_shift")
    assert 4096 < first <= 4096 + LIMIT
    assert 12288 <= last < 12288 + LIMIT - 256


@pytest.mark.parametrize(("others", "warned"), [(1, {("entropy_shift", (2,))}), (1.3, set())])
def test_a_layer_whose_entropy_only_leads_that_of_all_the_others_is_following_the_traffic(others, warned):
    router, scale = Router(4, 8, 2), np.array([others, others, 1.6, others])[:, None]
    stream = router.traffic(4096, request_tokens=16) + router.traffic(2048, request_tokens=16, scale=scale)
    assert {(verdict.condition, verdict.layers) for _, verdict in history(stream)} == warned


def test_scaled_logits_in_one_layer_of_61():
    router, scale = Router(61, 16, 2), np.where(np.arange(61) == 40, 2, 1)[:, None]
    (verdict,) = final(router.traffic(4096) + router.traffic(2560, scale=scale))
    assert (verdict.condition, verdict.layers, verdict.actionable) == ("entropy_shift", (40,), True)
    assert verdict.value < verdict.threshold


def test_verdicts_say_where_how_much_and_what_to_do(router, random):
    prose = router.traffic(4096)
    cold, busy = coldest_first(prose, 6)[0], sorted(coldest_first(prose, 2)[-3:].tolist())
    dead, hot = final(prose + heated(silenced(router.traffic(4096), 2, busy, random), 6, cold, random))
    assert (dead.condition, dead.severity, dead.layers, list(dead.experts)) == ("dead_experts", "warning", (2,), busy)
    assert dead.value == pytest.approx(prose.tally().counts[2, busy].sum() / 4096 / 4, rel=0.15)
    assert (hot.layers, hot.experts, hot.value) == ((6,), (cold,), pytest.approx(0.7, abs=0.05))
    assert hot.summary.startswith(f"Layer 6: {hot.value:.0%} of tokens go to expert {cold}, against ")
    assert "baseline reset" in hot.advice


def test_a_collapse_does_not_list_its_symptoms(router):
    (verdict,) = final(router.traffic(4096) + collapsed(router.traffic(4096), slice(2, 5)))
    assert (verdict.condition, verdict.layers, verdict.experts) == ("router_collapse", (2, 3, 4), (0, 1, 2, 3))
    assert verdict.summary.startswith("Layers 2-4, worst in layer 2: nearly every token goes to experts 0-3")


def test_a_collapse_stays_when_the_model_starts_to_repeat_itself(router):
    (verdict,) = final(collapsed(router.traffic(2048) + router.traffic(8192, loop=1)))
    assert verdict.condition == "router_collapse"


def test_most_tokens_on_a_few_experts_is_imbalance(router, random):
    prose = router.traffic(4096)
    partly = (collapsed(prose, 3)[:3400] + prose[3400:])[random.permutation(4096)]
    assert [(v.condition, v.layers) for v in final(prose + partly)] == [("expert_imbalance", (3,))]


def test_the_same_experts_silent_in_every_layer(router, random):
    prose = faulty = router.traffic(4096).as_trace()
    for layer in range(8):
        faulty = silenced(faulty, layer, range(8, 16), random)
    assert [(v.condition, v.layers) for v in final(prose + faulty)] == [("dead_experts", tuple(range(8)))]


def test_a_fault_soon_after_a_change_of_traffic(router, random):
    new = router.traffic(8192, kind=1)
    stream = cycled(router.traffic(4096), 30_000) + new[:4096] + silenced(new[4096:], 1, range(8), random)
    assert [(v.condition, v.layers) for v in final(stream)] == [("dead_experts", (1,))]


def test_a_fault_outlasts_the_baselines_memory_and_a_change_of_traffic(router, random):
    prose, other = router.traffic(4096), router.traffic(4096, kind=1)
    cold = coldest_first(prose, 6)[0]
    faulty = heated(silenced(cycled(prose, 20_000) + cycled(other, 20_000), 5, range(8), random), 6, cold, random)
    *_, (_, judge) = judged(prose + faulty, baseline_tokens=4096)
    assert [verdict.condition for verdict in alarms(judge.verdicts)] == ["dead_experts", "hot_expert"]
    assert judge.baseline.tally.counts[6, cold] < 0.1 * judge.baseline.tally.tokens[6]
    assert final(prose + faulty + other, baseline_tokens=4096) == []


def test_a_pinned_baseline_shows_a_fault_in_one_huge_block_from_a_cold_start(router, random):
    pinned = Baseline(router.traffic(4096).tally(), pinned=True)
    faulty = cycled(silenced(router.traffic(8192), 4, range(8), random), 100_000)
    assert [v.layers for v in final(faulty, block=100_000, baseline=pinned)] == [(4,)]
    assert final(faulty, block=100_000) == []
