import numpy as np
import pytest

from moescope.routing.model import Model
from moescope.routing.tuning import Forecast, Tuning
from moescope_rebalance import bias
from moescope_rebalance.decision import NoChange, Proposal

MODEL = Model("m", (0, 1), 4, 1)
ROWS = np.ones(2, bool)


def forecast(balance, moved=0):
    elbi, moved = (np.tile(np.broadcast_to(each, len(balance))[:, None], 2) for each in (balance, moved))
    return Forecast(elbi, elbi, moved, np.full(2, 1e9))


def proposed(balance, moved, budget):
    """Each candidate's bias is the share of weight that it moves. The first is no bias, and the second is in force."""
    tried = [Tuning(MODEL.layers, bias=np.full((2, 4), each)) for each in moved]
    return bias.propose(tried, forecast(balance, moved), ROWS, MODEL, enough=1, budget=budget)


def test_balanced_load_gets_no_bias():
    assert not any(each.actions for each in bias.candidates(MODEL, Tuning(), np.full((2, 4), 50), 0.4))


def test_a_bias_keeps_to_its_bound_and_its_step():
    in_force = Tuning(MODEL.layers, bias=np.array([[-0.3, 0, 0, 0.1], [0.1] * 4]))
    tried = bias.candidates(MODEL, in_force, np.array([[90, 10, 0, 0], [0, 0, 0, 0]]), 0.4, step=0.2)
    np.testing.assert_allclose(tried[1].bias, in_force.bias)
    np.testing.assert_allclose(tried[7].bias, [[-0.4, 0.2, 0.2, 0.3], [0.1] * 4])
    assert max(abs(each.bias - in_force.bias).max() for each in tried[1:]) == pytest.approx(0.2)


def test_a_layer_without_a_sample_keeps_its_bias():
    tried = [Tuning(MODEL.layers, bias=np.full((2, 4), value)) for value in (0, 1, 2)]
    elbi = np.array([[0.1, np.nan], [0.2, np.nan], [0.3, np.nan]])
    assert bias.evenest(tried, Forecast(elbi, elbi, elbi, np.ones(2)))[:, 0].tolist() == [2, 1]


def test_the_blend_spends_the_budget_and_no_more():
    balance, moved = [0.2, 0.2, 0.3, 0.38, 0.35], [0, 0, 0.03, 0.07, 0.2]
    tight, roomy = proposed(balance, moved, 0.05), proposed(balance, moved, 0.5)
    assert tight.at_budget and 0.045 < tight.moved < 0.05
    assert (roomy.value.max(), roomy.at_budget) == (0.07, False)


@pytest.mark.parametrize(("spent", "answer"), [(0.01, Proposal), (0.047, NoChange), (0.051, Proposal)])
def test_a_bias_that_has_spent_its_budget_is_not_refitted_for_little(spent, answer):
    assert isinstance(proposed([0.2, 0.3, 0.33], [0, spent, 0.04], 0.05), answer)


def test_a_bias_that_no_longer_gains_is_withdrawn():
    proposal = proposed([0.4, 0.3, 0.35], [0, 0.02, 0.01], 0.05)
    assert proposal.withdraws and not proposal.value.any()


def test_an_effect_that_is_missing_or_unknown_is_not_verified():
    proposal = proposed([0.2, 0.2, 0.3], [0, 0, 0.01], 0.05)
    outcomes = [
        bias.verify(proposal, forecast([0.2 + gain]), forecast([0.2]), MODEL) for gain in (0.08, 0.01, -0.1, np.nan)
    ]
    assert [outcome.worked for outcome in outcomes] == [True, False, False, False]
