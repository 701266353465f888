import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from moescope.routing import measures
from moescope.routing.measures import Measures
from moescope.routing.placement import Placement
from moescope.routing.steps import Steps
from moescope.routing.tally import STEP_BUCKETS, Tally
from moescope.routing.variety import Variety

LOADS = arrays(np.int64, st.integers(2, 64), elements=st.integers(0, 10**9)).filter(np.any)
COUNTS = st.sampled_from([np.uint8, np.uint16, np.int32]).flatmap(
    lambda dtype: arrays(dtype, array_shapes(min_dims=3, max_dims=3, max_side=9), elements=st.integers(0, 255))
)


def steps_of(counts):
    each = np.ones(len(counts), int)
    return Steps(counts, counts.sum(axis=2, dtype=int), each, each)


def test_elbi_uses_the_population_deviation_and_is_not_clamped():
    assert measures.elbi(np.array([[5, 5, 5, 5], [1, 1, 3, 3], [8, 0, 0, 0]])) == pytest.approx([1, 0.5, 1 - 3**0.5])


def test_spread_runs_from_the_same_experts_to_even_load():
    assert measures.spread(np.array([[9, 9, 0, 0], [3, 3, 3, 3]]), 2) == pytest.approx([0, 1])


def test_balancedness_reduces_over_devices_and_not_over_layers():
    assert measures.balancedness(np.array([[100, 200], [100, 200]])) == 0.75


def test_nothing_is_known_without_traffic():
    assert all(np.isnan(values).all() for values in vars(Measures.of(Tally.zeros(3, 8), 2)).values())


def test_the_step_time_quantile_interpolates_in_its_bucket():
    buckets = np.zeros(len(STEP_BUCKETS) + 1)
    buckets[[0, 4]] = 90, 10
    assert measures.step_time_quantile(buckets, 0.95) == pytest.approx((STEP_BUCKETS[3] + STEP_BUCKETS[4]) / 2)


@given(LOADS, st.integers(1, 1000), st.randoms())
def test_measures_ignore_scale_and_the_order_of_experts(load, factor, random):
    other = np.array(random.sample(list(load * factor), len(load)))
    for measure in (measures.elbi, measures.load_entropy, measures.peak_to_mean):
        assert measure(other) == pytest.approx(measure(load), abs=1e-9)
    assert 1 - math.sqrt(len(load) - 1) - 1e-9 <= measures.elbi(load) <= 1
    assert 0 <= measures.load_entropy(load) <= math.log(len(load)) + 1e-9


@given(LOADS)
def test_drift_is_a_symmetric_share_of_one_bit(load):
    assert measures.drift(load, load) == pytest.approx(0, abs=1e-12)
    assert measures.drift(load, load[::-1]) == pytest.approx(measures.drift(load[::-1], load))
    assert measures.drift(np.append(load, 0), np.append(0 * load, 1)) == pytest.approx(1)


@given(COUNTS, st.sampled_from([0.5, 1, 1.5, 2]))
def test_overflow_and_unique_experts_equal_a_plain_loop(counts, factor):
    tally = Tally.of(steps_of(counts), factor)
    for layer, rows in enumerate(counts.transpose(1, 0, 2).tolist()):
        over = sum(max(0, routes - math.ceil(factor * sum(row) / len(row))) for row in rows for routes in row)
        assert tally.step_overflow[layer] == over
        assert tally.step_unique[layer] == sum(routes > 0 for row in rows for routes in row)
        assert tally.counts[layer].tolist() == [sum(column) for column in zip(*rows, strict=True)]


@given(COUNTS, st.integers(1, 600), st.integers(2, 5))
def test_cutting_or_thinning_steps_keeps_their_sums(counts, tokens, records):
    steps = steps_of(counts)
    whole, thinned = Tally.of(steps), steps.thinned(records)
    np.testing.assert_equal(vars(sum(map(Tally.of, steps.blocks(tokens)), Tally.zeros(*counts.shape[1:]))), vars(whole))
    np.testing.assert_array_equal(Tally.of(thinned).counts, whole.counts)
    assert len(thinned) <= records and thinned.passes.sum() == len(steps)


@given(LOADS, st.integers(1, 7))
def test_a_placement_loses_no_route(load, devices):
    assert Placement.in_order(1, len(load), devices).device_load(load[None]).sum() == load.sum()


def test_replicas_share_their_experts_routes():
    assert Placement(np.array([[0, 1, 0, 2]]), 2).device_load(np.array([[10, 1, 2]])).tolist() == [[6, 7]]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=40), st.integers(1, 700))
def test_variety_does_not_depend_on_how_tokens_are_batched(pattern, batch):
    ids, variety = np.resize(pattern, 1500), Variety()
    firsts = np.concatenate([variety.firsts(ids[start : start + batch]) for start in range(0, 1500, batch)])
    np.testing.assert_array_equal(firsts, Variety().firsts(ids))
    assert firsts.sum() == 3 * len(set(pattern))


def test_small_and_large_samples_of_one_load_compare_equal():
    random = np.random.default_rng(1)
    popularity = random.normal(0, 0.5, 256)
    ids = np.argsort(-(popularity + random.gumbel(size=(16384, 256))), axis=1)[:, :8]
    small = np.array([np.bincount(part.ravel(), minlength=256) for part in np.split(ids, 64)])
    whole = measures.elbi(small.sum(axis=0))
    assert measures.elbi(small).mean() < whole - 0.08
    corrected = measures.elbi_beyond_chance(measures.elbi(small), small.mean(axis=1), 8 / 256)
    assert corrected.mean() == pytest.approx(whole, abs=0.01)
