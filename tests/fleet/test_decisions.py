import time
from itertools import permutations

import pytest

from moescope.api.control import NOBODY
from moescope.api.fleet import Decision, Decisions, Values
from moescope.fleet.decisions import DecisionLog, on_our_clock, seconds_left


def tau(stamp, layers=(0, 1), routers=("a",), until=None):
    changes = [Values("tau", "tau 2", list(layers), [2.0] * len(layers))]
    return Decision(stamp, NOBODY, changes=changes, routers=list(routers), until=until)


@pytest.mark.parametrize(
    "decisions, standing",
    [
        ([tau(1), Decision(2, NOBODY, frozen=True), Decision(3, NOBODY, reset=True), tau(4)], [2, 3, 4]),
        ([Decision(1, NOBODY, frozen=True), Decision(2, NOBODY, frozen=False)], [2]),
        ([tau(1), tau(2), tau(3, layers=[0]), tau(4, routers=["b"])], [2, 3, 4]),
        ([tau(1), tau(2, until=time.time() + 1e6), tau(3, until=1)], [1, 2]),
    ],
)
def test_decisions_merge_alike_in_any_order(decisions, standing):
    for order in permutations(decisions):
        log = DecisionLog()
        for decision in order:
            log.merge([decision])
        assert (log.stamps, log.merge(decisions)) == (standing, [])


def test_a_time_limit_does_not_depend_on_the_senders_clock():
    (decision,) = on_our_clock(Decisions(now=1000, decisions=[tau(1, until=4600)]))
    assert 3000 < seconds_left(decision) <= 3600
