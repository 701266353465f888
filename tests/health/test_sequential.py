"""Faults are seen soon, dated, told apart from traffic, and found at any rate of traffic."""

from dataclasses import replace

import numpy as np
import pytest

from moescope.health.baseline import Baseline
from moescope.health.judge import Judge
from moescope.settings.conditions import ConditionSettings
from tests.support.fault_trials import COLLAPSE_ONE, DEAD, HOT, NAN, changing, faults_of, trial
from tests.support.healthy_mixes import false_warnings, real_mix, synthetic_mix
from tests.support.traffic import (
    Router,
    Stream,
    alarms,
    collapsed,
    from_logits,
    heated,
    history,
    judged,
    read_trace,
    with_nan,
)

WITHIN = {COLLAPSE_ONE: (256, 128), NAN: (256, 512), DEAD: (1024, 512), HOT: (1024, 512)}  # seen, dated
ROUTER = Router(12, 32, 8)
PROSE = ROUTER.traffic(4096)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def last(stream, **options):
    *_, (_, judge) = judged(stream, **options)
    return judge


def conditions(judge):
    return {verdict.condition: verdict for verdict in judge.verdicts}


def check_speed(stream):
    for fault in set(WITHIN) & set(faults_of(stream)):
        outcome = trial(stream, fault, np.random.default_rng(len(fault)), length=1024, after=0)
        assert outcome.found and outcome.seen_after <= WITHIN[fault][0], (fault, outcome)
        assert outcome.misdated_by <= WITHIN[fault][1], (fault, outcome)


@pytest.mark.parametrize("shape", [(8, 8, 1), (8, 16, 4), (6, 256, 8)])
def test_faults_are_seen_soon_and_dated(shape):
    check_speed(Router(*shape).traffic(8192))


@pytest.mark.parametrize("name", ["granite-code", "granite-chinese", "esft-lite-law"])
def test_faults_in_real_traces_are_seen_soon_and_dated(test_data, name):
    check_speed(read_trace(test_data / "traces" / f"{name}.npz"))


@pytest.mark.parametrize("fault", [DEAD, HOT])
def test_faults_are_found_while_the_traffic_keeps_changing(test_data, fault, random):
    kinds = [read_trace(test_data / "traces" / f"granite-{name}.npz") for name in ("code", "english", "chinese")]
    outcomes = [trial(changing(kinds, random), fault, random, 128, 3072, after=0) for _ in range(10)]
    assert all(outcome.found for outcome in outcomes)


def test_the_real_traces_in_any_order_with_a_repeated_token_raise_nothing(test_data, random):
    traces = [read_trace(path) for path in sorted((test_data / "traces").glob("granite-*.npz"))]
    repeated = traces[0][np.full(1024, 700)]
    assert false_warnings(real_mix([*traces, repeated], 60_000, random)) == []


@pytest.mark.parametrize("shape", [(1, 16, 2), (2, 8, 2), (8, 64, 1)])
@pytest.mark.parametrize("tokens", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_few_layers_loops_and_repeated_tokens_raise_nothing(shape, tokens, random):
    assert false_warnings(synthetic_mix(Router(*shape), tokens, random)) == []


def test_a_trace_that_turns_into_a_short_loop_has_no_dead_experts():
    router = Router(8, 64, 1, seed=3)
    assert history((router.traffic(4200) + router.traffic(5000, loop=12)).as_trace()) == []


def test_three_words_that_share_their_experts_in_one_layer_are_no_collapse():
    words = np.array([[[0, 1], [2, 3], [4, 5]], [[2, 3], [4, 5], [4, 5]], [[4, 5], [0, 1], [4, 5]]])
    assert history(Stream(words[np.arange(4096) % 3], 8)) == []


def test_a_looping_phrase_beside_a_repeated_token_raises_nothing(random):
    mixed = (ROUTER.traffic(3000, loop=12) + ROUTER.traffic(3000, loop=1))[random.permutation(6000)]
    assert history(PROSE + mixed + PROSE) == history((PROSE + mixed + PROSE).as_trace()) == []


@pytest.mark.parametrize("healthy", [0, 4096])
def test_a_repeated_token_whose_input_is_unknown_is_no_collapse(healthy):
    stream = PROSE[:healthy] + ROUTER.traffic(4096, loop=1)
    assert history(Stream(stream.ids, stream.experts, stream.entropy)) == []


@pytest.mark.parametrize("block", [1, 512, 2048, 8192])
@pytest.mark.parametrize("layers", [2, 12])
def test_weights_that_become_zero_are_critical_though_one_token_is_written(block, layers):
    healthy = Router(layers, 8, 2).traffic(8192)
    zero = from_logits(np.zeros((max(block, 256), layers, 8), np.float32), 2, np.zeros(max(block, 256), int))
    judge = last(healthy, block=2048)
    for tally in zero.blocks(block):
        judge.feed(tally)
    assert conditions(judge)["router_collapse"].layers == tuple(range(layers))


def test_a_collapse_of_every_layer_at_the_end_is_no_change_of_traffic():
    judge = last((PROSE + PROSE + collapsed(PROSE[:1284])).as_trace())
    assert list(conditions(judge)) == ["router_collapse"]


def test_the_share_of_nan_is_that_since_it_began():
    verdict = conditions(last(PROSE[:2000] + with_nan(PROSE[:500], 3), block=64))["nonfinite_logits"]
    assert verdict.value > 0.95 and verdict.tokens[0] == pytest.approx(2000, abs=64)


def test_rare_nan_does_not_flap(random):
    stream = ROUTER.traffic(16384)
    stream.entropy[random.random(len(stream)) < 0.04, 3] = np.nan
    held = [at for at, _ in history(stream)]
    assert held == list(range(held[0], 16385, 256)) and held[0] <= 2048


def masked(stream, experts, random):
    """In every layer, routes to these experts go to others."""
    order = random.random((*stream.ids.shape[:2], stream.experts))
    np.put_along_axis(order, stream.ids.astype(int), 2, axis=2)
    order[:, :, experts] = np.where(random.random((len(stream), 1, 1)) < 0.05, order[:, :, experts], -1)
    return Stream(np.argsort(-order, axis=2)[:, :, : stream.ids.shape[2]], stream.experts)


def test_the_same_experts_starved_in_every_layer_are_no_change_of_traffic(random):
    other = masked(ROUTER.traffic(2560, kind=1), range(8, 24), random)
    (verdict,) = last(other, baseline=Baseline(PROSE.tally(), pinned=True)).verdicts
    assert (verdict.condition, verdict.layers) == ("dead_experts", tuple(range(12)))
    assert set(verdict.experts) <= set(range(8, 24)) and len(verdict.experts) > 12


def test_the_same_expert_hot_in_every_layer_is_no_change_of_traffic(random):
    other = ROUTER.traffic(2560, kind=1).as_trace()
    for layer in range(12):
        other = heated(other, layer, 5, random, 0.6)
    (verdict,) = last(other, baseline=Baseline(PROSE.tally(), pinned=True)).verdicts
    assert (verdict.condition, verdict.experts) == ("hot_expert", (5,))


def test_layers_that_share_a_router_may_move_together():
    router = Router(1, 32, 4, skew=0.6)
    stream = (router.traffic(4096) + router.traffic(4096, kind=1)).as_trace()
    assert history(stream.routed(stream.ids.repeat(12, axis=1))) == []


def rerouted(stream):
    """Each layer but the first keeps its load, and gives each token the experts of the one before it."""
    ids = stream.ids.copy()
    ids[:, 1:] = np.roll(ids[:, 1:], 1, axis=0)
    return stream.routed(ids)


def test_tokens_that_lose_their_experts_make_the_model_suspect_and_are_not_learned():
    judge = last(PROSE + rerouted(ROUTER.traffic(8192)))
    (verdict,) = judge.verdicts
    assert (verdict.condition, verdict.tokens[0]) == ("model_suspect", pytest.approx(4096, abs=256))
    assert verdict.detected <= 4096 + 1024 and judge.baseline.tally.tokens.max() <= 4096


def test_permuted_experts_are_suspect_after_a_restart_by_their_load_alone(test_data):
    healthy, permuted = (read_trace(test_data / f"faults/granite-{own}.npz") for own in ("healthy", "experts-permuted"))
    judge = last(permuted + permuted, baseline=Baseline(healthy.tally()))
    assert [(verdict.condition, verdict.experts) for verdict in judge.verdicts] == [("model_suspect", ())]
    assert judge.baseline.tally.tokens.max() == len(healthy)


def test_steering_is_not_taken_for_damage():
    judge = Judge(PROSE.model, "adaptive", ConditionSettings())
    for at, block in enumerate((PROSE + rerouted(ROUTER.traffic(4096))).blocks(256)):
        judge.feed(block, steered=at >= 16)
    assert judge.verdicts == []


def test_drift_blames_the_traffic_only_where_known_tokens_keep_their_experts():
    router = Router(8, 32, 4)
    stream = router.traffic(8192) + router.traffic(4096, kind=1)
    known, unknown = (conditions(last(own))["drift"].advice for own in (stream, stream.as_trace()))
    assert "the traffic has changed" in known and "traffic has changed" not in unknown


@pytest.mark.parametrize(
    ("condition", "faulty", "sampled"),
    [("invalid_routes", "invalid", "audited"), ("invalid_positions", "positions_invalid", "positions_audited")],
)
def test_invalid_tokens_warn_until_audited_ones_are_sound_again(condition, faulty, sampled):
    judge, blocks = last(PROSE), list(ROUTER.traffic(4096).blocks(256))

    def held_after(count, **sums):
        for _ in range(count):
            judge.feed(replace(blocks.pop(), **{name: np.full(12, value) for name, value in sums.items()}))
        return [verdict.condition for verdict in alarms(judge.verdicts)]

    assert held_after(1, **{sampled: 256, faulty: 4}) == [condition]
    assert held_after(4) == [condition]
    assert held_after(4, **{sampled: 256}) == []


def test_a_predecessor_with_other_numbers_shows_a_scaled_router_and_silent_experts(random):
    def against_predecessor(stream):
        judge = Judge(stream.model, "adaptive", ConditionSettings())
        judge.rebase(None, Baseline(PROSE.tally()))
        for block in stream.blocks(256):
            judge.feed(block)
        return [verdict.condition for verdict in alarms(judge.verdicts)]

    retrained = Router(12, 32, 8, seed=5)
    assert against_predecessor(retrained.traffic(4096)) == []
    assert against_predecessor(retrained.traffic(4096, scale=3)) == ["entropy_shift"]
    assert against_predecessor(masked(retrained.traffic(4096), range(8, 24), random)) == ["dead_experts"]
