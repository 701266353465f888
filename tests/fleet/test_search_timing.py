"""An agent's traffic to its peers does not grow with the fleet."""

import pytest

from moescope.fleet.search import PEERS_A_ROUND, Findings
from moescope.fleet.search_timing import SearchTiming


def asked(pods, seconds, satisfied):
    """The peers that are asked while the first check waits, and in all, if each round takes one tick."""
    timing, left, first, total = SearchTiming(0), pods, 0, 0
    for now in (tick / 2 for tick in range(2 * seconds)):
        if now >= timing.due:
            some = min(left or pods, PEERS_A_ROUND)
            left, first, total = (left or pods) - some, first + some * timing.is_starting(now), total + some
            timing.after(Findings(pods, ["url"] * left, {}, {}, timed_out=False), satisfied, now)
    return first, total


@pytest.mark.parametrize("satisfied, most", [(True, (4, 80)), (False, (12, 104))])
def test_ten_minutes_cost_the_same_among_20_pods_and_2000(satisfied, most):
    assert asked(20, 600, satisfied) == asked(2000, 600, satisfied) == most


def test_a_slow_peer_is_given_longer_each_time_and_holds_the_first_check_up_only_briefly():
    timing, waits = SearchTiming(0), []
    for _ in range(5):
        waits.append(timing.wait_seconds)
        timing.after(Findings(1, [], {}, {}, timed_out=True), False, sum(waits))
        assert timing.is_starting(sum(waits)) == (sum(waits) < 10)
    assert waits == [2, 4, 8, 16, 16]
