import numpy as np
import pytest

from moescope.routing.measures import load_entropy
from moescope.routing.tuning import Forecast
from moescope_rebalance import temperature
from moescope_rebalance.decision import NoChange

LOGITS = np.random.default_rng(0).normal(size=(12, 200, 32))
ALL = range(12)


def entropy(scale):
    return load_entropy(np.exp(LOGITS * np.reshape(scale, (-1, 1, 1)))).mean(axis=1)


def proposed(scale, flagged, tau=1.0, moved=0.1, step=10, limit=10):
    """For routers whose weights are `scale` times too large."""
    curves = np.array([entropy(np.divide(scale, each)) for each in (1, *tau * temperature.FACTORS)])
    forecast = Forecast(curves * 0, curves, np.full_like(curves, moved), np.full(12, 200))
    rows, bounds = np.isin(ALL, flagged), {"step": step, "limit": limit, "budget": 0.35}
    return temperature.propose(forecast, np.full(12, tau, np.float32), entropy(1), rows, 32, **bounds)


@pytest.mark.parametrize("fault", [0.4, 2, 3])
def test_a_fault_of_the_whole_model_is_mended_everywhere_from_a_few_layers(fault):
    traffic = np.linspace(0.85, 1.15, 12)
    tau = proposed(fault * traffic, [10, 11]).value
    assert len(set(tau)) == 1
    assert tau[0] == pytest.approx(fault, 0.03)


def test_a_local_fault_is_mended_only_there():
    tau = proposed([1.2] * 4 + [1] * 6 + [2, 2], [0, 10, 11]).value
    np.testing.assert_allclose(tau, [1] * 10 + [2, 2], rtol=0.02)


def test_what_traffic_does_to_one_layer_is_left_alone():
    assert isinstance(proposed([1] * 11 + [1.25], [11]), NoChange)


def test_a_step_away_from_neutral_keeps_to_its_step_its_limit_and_its_budget():
    assert proposed(3, ALL, step=2).value.tolist() == [2] * 12
    assert "limit of 2" in proposed(3, ALL, tau=2, limit=2).reason
    assert proposed(3, ALL, moved=0.5).at_budget


@pytest.mark.parametrize(("fault", "left"), [(1, 1), (1.2, 1), (0.5, 1), (2, 2)])
def test_a_step_towards_neutral_has_no_step_limit_and_no_budget(fault, left):
    proposal = proposed(fault, ALL, tau=4, step=1.1, moved=0.9)
    assert proposal.withdraws
    np.testing.assert_allclose(proposal.value, left, rtol=0.03)


def test_a_temperature_is_verified_against_the_same_traffic_without_it():
    proposal = proposed(2, ALL)
    assert temperature.verify(proposal, entropy(1), entropy(1), entropy(2)).worked
    assert not temperature.verify(proposal, entropy(1), entropy(1), entropy(1)).worked


def test_only_entropy_beyond_its_target_is_an_overshoot():
    tau, none = np.array([2, 2, 1]), np.zeros(3, bool)
    assert temperature.overshooting(tau, np.full(3, 3.5), np.full(3, 3), none).tolist() == [True, True, False]
    assert not temperature.overshooting(tau, np.full(3, 2.5), np.full(3, 3), none).any()
    mixed = temperature.overshooting(tau, np.array([3.5, 2.6, 3]), np.full(3, 3), ~none)
    assert mixed.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("in_force", "changed", "neutral", "harmful"),
    [
        (0.9, 0.88, 0.9, False),
        (0.9, 0.8, 0.9, True),
        (0.82, 0.8, 0.9, True),
        (0.9, 0.6, 0.6, True),
        (0.9, np.nan, 0.9, True),
    ],
)
def test_harm_is_judged_against_the_better_of_now_and_neutral(in_force, changed, neutral, harmful):
    elbi = np.array([[in_force], [changed], [neutral]])
    assert temperature.harm(Forecast(elbi, elbi, elbi, np.ones(1)), np.ones(1, bool))[0] == harmful
