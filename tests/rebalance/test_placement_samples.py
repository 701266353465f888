import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

from moescope.routing.placement import Placement
from moescope_rebalance.placement import Plan, plan, planner
from moescope_rebalance.placement.moments import Moments
from moescope_rebalance.placement.verdict import balance
from tests.support.placements import assert_sound, moves_between, problems
from tests.support.planners import changing_loads, mixed_traffic, sglang_planner, trace_halves, vllm_planner

LAYERS = 20  # enough to average over, and enough that the planner makes as few restarts as it does for 58


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(problems(samples=(3,)))
def test_every_plan_is_sound_and_a_revision_never_makes_a_layer_worse(problem):
    before, after, topology, anything = problem
    first = plan(before, **topology).placement
    revised, repaired = (plan(after, **topology, current=current) for current in (first, anything))
    for placement in (first, revised.placement, repaired.placement):
        assert_sound(placement, before.shape[2], **topology)
    assert repaired.moves == moves_between(anything, repaired.placement)
    assert (revised.placement.peak(after) <= first.peak(after)).all()


def test_experts_that_rise_together_are_kept_apart():
    samples = np.array([[[9, 9, 1, 1]], [[1, 1, 9, 9]]]) * 1000
    assert plan(samples.sum(axis=0), 2).moves == 0, "the mean is even as it is"
    for current in (None, Placement.in_order(1, 4, 2)):
        result = plan(samples, 2, current=current)
        assert (result.before, result.after, result.moves) == (pytest.approx(10 / 18), 1, 2)


def test_groups_that_rise_together_go_to_different_nodes():
    samples = np.array([[[9, 9, 1, 1]], [[1, 9, 9, 1]], [[1, 1, 9, 9]], [[9, 1, 1, 9]]]).repeat(2, axis=2) * 1000
    result = plan(samples, 4, nodes=2, groups=4)
    assert result.before < 0.8 < result.after == 1


def test_the_spare_slot_goes_to_the_expert_that_bursts_and_not_to_the_heaviest_in_the_mean():
    samples = np.tile([[[1200, 200, 1000]], [[1200, 2000, 1000]]], (16, 1, 1))
    assert np.bincount(plan(samples, 4).placement.slots[0]).tolist() == [1, 2, 1]
    assert np.bincount(plan(samples.sum(axis=0), 4).placement.slots[0]).tolist() == [2, 1, 1]


def test_one_sample_gives_the_plan_for_that_load():
    load, _ = changing_loads(layers=4)
    for samples in (load[None], np.stack([load * 0, load])):
        assert np.array_equal(plan(samples, 32, 288).placement.slots, plan(load, 32, 288).placement.slots)


def test_beyond_its_limit_it_plans_for_the_sum(monkeypatch):
    monkeypatch.setattr(planner, "MAX_VARYING_SLOTS", 39)
    samples, *_ = mixed_traffic(layers=2, experts=32)
    assert np.array_equal(plan(samples, 4, 40).placement.slots, plan(samples.sum(axis=0), 4, 40).placement.slots)


def test_covariances_that_are_only_chance_count_for_little():
    for kinds, low, high in ((1, 0, 0.2), (4, 0.9, 1)):
        samples, *_ = mixed_traffic(layers=1, kinds=kinds)
        measured = np.cov(samples[:, 0].T / samples[0].sum(), bias=True)
        kept = Moments.of(samples).covariance()[0]
        assert kept.diagonal() == pytest.approx(measured.diagonal(), rel=1e-3)
        assert low < np.median(kept / measured) < high


def test_unchanged_traffic_moves_nothing_and_more_of_it_is_no_reason_to_move():
    _, samples, later = mixed_traffic(layers=LAYERS)
    first = plan(samples, 32, 288).placement
    assert plan(samples, 32, current=first).moves == 0
    assert not plan(later[:32], 32, current=first).on(later[32:]).worthwhile


def test_a_gain_that_is_only_chance_does_not_survive_unseen_traffic():
    steps = np.random.default_rng(0).multinomial(512, np.full(64, 1 / 64), (40, 8))
    result = plan(steps[:4], 8)
    assert result.saving > 0.05
    assert abs(result.on(steps[4:]).saving) < 0.01
    assert not result.on(steps[4:]).worthwhile


def digest_of_plans():
    """With idle experts and few tokens, so that many loads are equal."""
    before, after, _ = mixed_traffic(layers=3, experts=128, tokens=16, steps=24)
    before[:, :, ::7] = after[:, :, ::5] = 0
    digest = hashlib.sha256()
    for nodes in (1, 4):
        first = plan(before, 16, 160, nodes=nodes, groups=8).placement
        second = plan(after, 16, nodes=nodes, groups=8, current=first).placement
        digest.update(first.slots.tobytes() + second.slots.tobytes())
    return digest.hexdigest()


def test_a_rank_with_another_cpu_and_more_threads_gets_the_same_plan():
    optional = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    older = {"NPY_DISABLE_CPU_FEATURES": " ".join(optional), "OPENBLAS_CORETYPE": "Nehalem", "OMP_NUM_THREADS": "2"}
    script = f"import runpy; print(runpy.run_path({__file__!r})['digest_of_plans']())"
    other = subprocess.run([sys.executable, "-c", script], env=os.environ | older, capture_output=True, text=True)
    assert other.stdout.strip() == digest_of_plans(), other.stderr


@pytest.fixture(scope="module")
def peers():
    return [peer for peer in (vllm_planner(), sglang_planner()) if peer] or pytest.skip("no rig for vLLM or SGLang")


def assert_beats(peers, samples, later, devices, slots, nodes, imbalance):
    ours = plan(samples, devices, slots, nodes=nodes, groups=8).placement
    for peer in peers:
        theirs = balance(peer(samples.sum(axis=0), devices, slots, nodes, 8), later)
        assert balance(ours, later) >= theirs - 0.005
        assert 1 - balance(ours, later) <= imbalance * (1 - theirs)


@pytest.mark.rig
@pytest.mark.parametrize(
    ("devices", "nodes", "imbalance", "moves"),
    [(32, 1, 1 / 3, 0.2), (72, 1, 1 / 2, 0.4), (144, 1, 1, 0.4), (32, 4, 0.8, 0.4)],
)
def test_on_later_traffic_it_beats_the_engines_planners_in_few_moves(peers, devices, nodes, imbalance, moves):
    before, after, later = mixed_traffic(seed=1, layers=LAYERS)
    assert_beats(peers, after, later, devices, 288, nodes, imbalance)
    first = plan(before, devices, 288, nodes=nodes, groups=8).placement
    ours = plan(after, devices, nodes=nodes, groups=8, current=first).on(later)
    for peer in peers:
        first = peer(before.sum(axis=0), devices, 288, nodes, 8)
        theirs = Plan.of(later, first, peer(after.sum(axis=0), devices, 288, nodes, 8, first))
        assert ours.after > theirs.after
        assert ours.moves <= moves * theirs.moves


@pytest.mark.rig
@pytest.mark.parametrize(("kinds", "tokens", "steps"), [(4, 64, 64), (1, 64, 64), (1, 16_384, 64), (1, 1024, 3)])
def test_where_there_is_little_to_learn_it_is_no_worse(peers, kinds, tokens, steps):
    _, samples, later = mixed_traffic(seed=1, layers=LAYERS, kinds=kinds, tokens=tokens)
    for devices in (32, 144):
        assert_beats(peers, samples[:steps], later, devices, 288, 1, np.inf)


@pytest.mark.rig
@pytest.mark.parametrize(("model", "slots"), [("Granite", 40), ("ESFT-lite", 64)])
def test_on_real_traces_it_halves_their_imbalance(peers, test_data, model, slots):
    earlier, later = trace_halves(test_data, model, 256)
    assert_beats(peers, earlier.samples(), later.steps(), 8, slots, 1, 1 / 2)
