import numpy as np
import pytest

from moescope.routing.measures import elbi, load_entropy
from moescope_rebalance import router
from moescope_rebalance.controller import Pacing, delivered, is_worthwhile, steady_elbi

LOGITS = np.random.default_rng(0).normal(size=(12, 200, 32))


def entropy(scale):
    return load_entropy(np.exp(LOGITS * np.reshape(scale, (-1, 1, 1)))).mean(axis=1)


def restored(scale, flagged):
    curves = np.array([entropy(np.divide(scale, factor)) for factor in router.TAU_FACTORS])
    return router.restoring_tau(curves, entropy(1), np.ones(12), np.isin(np.arange(12), flagged), 32)


@pytest.mark.parametrize("fault", [0.4, 2, 3])
def test_a_fault_of_the_whole_model_is_mended_everywhere_from_a_few_layers(fault):
    traffic = np.linspace(0.85, 1.15, 12)
    tau = restored(fault * traffic, [10, 11])
    assert len(set(tau)) == 1
    assert tau[0] == pytest.approx(fault, 0.03)


def test_a_local_fault_is_mended_only_there():
    np.testing.assert_allclose(restored([1.2] * 4 + [1] * 6 + [2, 2], [0, 10, 11]), [1] * 10 + [2, 2], rtol=0.02)


def test_what_traffic_does_to_one_layer_is_left_alone():
    assert (restored([1] * 11 + [1.25], [11]) == 1).all()


def test_balanced_load_gets_no_bias():
    assert not router.bias_candidates(np.zeros((2, 8)), router.excess_load(np.full((2, 8), 50)), 0.4).any()


def test_a_bias_keeps_to_its_bound_and_its_step():
    excess = router.excess_load(np.array([[90, 10, 0, 0], [0, 0, 0, 0]]))
    bias = np.array([[-0.3, 0, 0, 0.1], [0.1] * 4])
    np.testing.assert_allclose(router.bias_candidates(bias, excess, 0.4, 0.2)[-1], [[-0.4, 0.2, 0.2, 0.3], bias[1]])


def test_the_blend_spends_the_budget_and_no_more():
    balance, moved = np.array([0.2, 0.3, 0.38, 0.35]), np.array([0, 0.03, 0.07, 0.2])
    blend = router.within_budget(balance, moved, 0.05)
    assert blend.at_budget
    assert 0.045 < blend.weights @ moved < 0.05
    roomy = router.within_budget(balance, moved, 0.5)
    assert (roomy.weights.tolist(), roomy.at_budget) == ([0, 0, 1, 0], False)


def test_small_and_large_samples_of_one_load_compare_equal():
    random = np.random.default_rng(1)
    popularity = random.normal(0, 0.5, 256)
    ids = np.argsort(-(popularity + random.gumbel(size=(16384, 256))), axis=1)[:, :8]
    small = np.array([np.bincount(part.ravel(), minlength=256) for part in np.split(ids, 64)])
    assert elbi(small).mean() < elbi(small.sum(axis=0)) - 0.08
    assert steady_elbi(elbi(small), np.array(256), 256, 8).mean() == pytest.approx(elbi(small.sum(axis=0)), abs=0.01)


def test_an_effect_that_is_missing_or_unknown_fails_the_check():
    assert [delivered(0.1, gain) for gain in (0.08, 0.01, -0.1, np.nan)] == [True, False, False, False]


def test_a_bias_that_has_spent_its_budget_is_not_refitted_for_little():
    assert [is_worthwhile(0.03, moved, 0.05) for moved in (0, 0.047, 0.051)] == [True, False, True]


def test_a_settled_action_wakes_for_new_layers_or_its_review():
    pacing = Pacing()
    pacing.rest(0, 10)
    pacing.settle(0, 300, {1, 2})
    assert [pacing.is_due(*call) for call in ((5, {3}), (20, {1}), (20, {1, 3}), (301, {1}))] == [0, 0, 1, 1]
    pacing.is_due(30, ())
    assert pacing.is_due(31, {1})
