from dataclasses import replace
from itertools import pairwise

import pytest

from moescope.control.checks.timing import Signs, Timing

IDLE = Signs(frozenset({"rank"}), "weights", "placement", frozenset(), critical=False, tokens=0)


def check_times(signs_at, seconds=1000):
    timing, times = Timing(), []
    for now in range(seconds):
        if timing.is_due(signs := signs_at(now), now, interval=300, retest=120):
            timing.checked(signs, now)
            times.append(now)
    return times


def from_100(**changes):
    return lambda now: replace(IDLE, **changes) if now >= 100 else IDLE


@pytest.mark.parametrize(
    ("signs_at", "times"),
    [
        (lambda now: IDLE, [0]),
        (lambda now: replace(IDLE, tokens=now), [0, 300, 600, 900]),
        (from_100(tokens=5), [0, 300]),
        (from_100(instances=frozenset({"restarted"})), [0, 101]),
        (from_100(computation="reloaded"), [0, 101]),
        (from_100(conditions=frozenset({"dead_experts"})), [0, 100]),
        (from_100(critical=True), list(range(0, 1000, 120))),
        (lambda now: replace(IDLE, setup=now // 5), [0, *range(31, 1000, 30)]),
        (lambda now: replace(IDLE, setup=now), [0, 300, 600, 900]),
    ],
    ids=["idle", "busy", "once used", "restart", "reload", "warning", "critical", "balancer", "never settles"],
)
def test_when_checks_run(signs_at, times):
    assert check_times(signs_at) == times


@pytest.mark.parametrize(("not_ready", "waits"), [(True, [1, 2, 4, 5, 5]), (False, [1, 2, 4, 8, 10])])
def test_a_check_that_could_not_run_is_tried_again_less_and_less_often(not_ready, waits):
    timing, tries = Timing(), []
    for now in range(40):
        if timing.is_due(IDLE, now, interval=10, retest=0):
            timing.failed(now, 10, not_ready=not_ready)
            tries.append(now)
    assert [later - earlier for earlier, later in pairwise(tries[:6])] == waits
