import numpy as np
import pytest

from moescope_rebalance.cache import CacheChoice, choose_size

RATIOS = np.array([1, 0.6, 0.4, 0.25, 0.1, 0.05, 0.02, 0.01, 0])
LIMITS = {"size": 2, "maximum": 8, "slot_bytes": 100, "free_bytes": 10_000}


@pytest.mark.parametrize(
    ("limits", "choice"),
    [
        ({}, CacheChoice(5, 0.05, 5, None)),
        ({"size": 8, "free_bytes": 0}, CacheChoice(5, 0.05, 5, None)),
        ({"maximum": 4}, CacheChoice(4, 0.1, 5, "maximum")),
        ({"free_bytes": 200}, CacheChoice(3, 0.25, 5, "memory")),
        ({"free_bytes": np.nan}, CacheChoice(2, 0.4, 5, "memory")),
    ],
)
def test_it_picks_the_smallest_size_that_meets_the_target_within_the_limits(limits, choice):
    assert choose_size(RATIOS, 0.05, **LIMITS | limits) == choice


def test_an_unknown_curve_gives_no_choice():
    assert choose_size(np.full(9, np.nan), 0.05, **LIMITS) is None
