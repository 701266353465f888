"""The rules on ranks' steps, on made-up heartbeats."""

from dataclasses import replace

import pytest

from moescope.exchange.rank import RankState
from moescope.exchange.reports import Pace, Progress, Reports
from moescope.health.rules.ranks import engine_stalled, slow_rank
from moescope.routing.tally import Tally
from tests.support.agent import identity

NOW = 10_000.0


def pace(seconds=0.02, tokens=8, context=4000, steps=64, age=1.0):
    return Pace(steps, tokens, context, seconds, NOW - age)


USUAL = (pace(),)


def rank(number=0, ranks=1, *, inside=None, paces=USUAL, replica=0, lockstep=0, silent=0.0, **progress):
    """`inside`: the seconds for which it has been in its eleventh step."""
    who = identity(rank=number if ranks > 1 else 0, ranks=ranks, replica=replica, lockstep=lockstep)
    known = {"entered": 10, "finished": 10, "pid": 100 + number, "paces": tuple(paces)}
    if inside is not None:
        known |= {"entered": 11, "since": NOW - silent - inside, "tokens": 8}
    reports = Reports(progress=Progress(**known | progress))
    return RankState(str(number), who, 0.0, NOW - silent, (0, 0), reports, totals=Tally.zeros(2, 8))


def test_a_step_that_hangs_is_a_stall_after_a_minute():
    assert engine_stalled([rank(inside=59)]) is None
    verdict = engine_stalled([rank(inside=61)])
    assert (verdict.condition, verdict.severity, verdict.value, verdict.threshold) == (
        "engine_stalled",
        "critical",
        61,
        60,
    )
    assert verdict.summary == "A step has been in progress for 61 s, and it should take 0.02 s. In it: pid 100."


def test_a_stall_says_where_each_rank_is():
    inside = [rank(number, 6, inside=300) for number in (1, 2)]
    others = [
        rank(0, 6, entered=11, finished=11),
        rank(3, 6),
        rank(4, 6, replica=1, finished=50),
        rank(5, 6, silent=290),
    ]
    summary = engine_stalled(inside + others).summary
    assert summary.endswith("In it: ranks 1-2. Not entered: ranks 3-4. Past it: rank 0. Silent: rank 5.")


def test_a_replica_that_waits_for_no_other_is_neither_named_nor_excused_by_them():
    compiling = rank(1, 2, inside=70, lockstep=1, paces=())
    assert engine_stalled([rank(0, 2, inside=61), compiling]).summary.endswith("s. In it: rank 0.")


@pytest.mark.parametrize(
    "states",
    [
        pytest.param([rank()], id="idle or asleep"),
        pytest.param([rank(silent=3000)], id="stopped between steps"),
        pytest.param([rank(inside=0.01, silent=3000)], id="stopped after a heartbeat that fell in a step"),
        pytest.param([rank(inside=900, paces=())], id="a first step"),
        pytest.param([rank(inside=900, compiled_at=NOW)], id="compiling again"),
        pytest.param([rank(inside=900, compiled_at=NOW - 30)], id="running what it has compiled"),
        pytest.param([rank(0, 2, inside=900), rank(1, 2, inside=900, compiled_at=NOW)], id="waiting for a compiler"),
        pytest.param([rank(inside=110, tokens=16)], id="a new size"),
        pytest.param([rank(0, 2, inside=110)], id="ranks in another pod"),
        pytest.param([rank(inside=600, tokens=32_768)], id="a huge prompt after small decodes"),
        pytest.param([rank(0, 2, inside=600, tokens=0), rank(1, 2, inside=600, tokens=32_768)], id="a peer's prompt"),
        pytest.param([rank(inside=200, paces=[pace(30.0)])], id="a slow machine"),
        pytest.param([rank(inside=900, closed=True)], id="closed in mid-step"),
        pytest.param([replace(rank(), reports=Reports())], id="a replay, or an earlier release"),
    ],
)
def test_what_is_no_stall(states):
    assert engine_stalled(states) is None


@pytest.mark.parametrize(
    "state",
    [
        pytest.param(rank(inside=1801, paces=()), id="a first step"),
        pytest.param(rank(inside=1861, compiled_at=NOW), id="a compiler"),
        pytest.param(rank(inside=61, compiled_at=NOW - 500), id="long after a compiler"),
        pytest.param(rank(inside=121, tokens=16), id="a new size"),
        pytest.param(rank(inside=61, tokens=8192, paces=[pace(), pace(0.5, 8192)]), id="a prompt of a known size"),
        pytest.param(
            rank(inside=61, tokens=64, paces=[pace(), pace(300, 64, steps=1)]), id="a size that once compiled"
        ),
    ],
)
def test_every_excuse_ends(state):
    assert engine_stalled([state]).condition == "engine_stalled"


def replicas(*paces, **last):
    """Replicas of two ranks each, which do not wait for each other."""
    ranks = 2 * len(paces)
    states = [rank(n, ranks, paces=[paces[n // 2]], replica=n // 2, lockstep=n // 2) for n in range(ranks - 2)]
    own = {"paces": [paces[-1]], "replica": len(paces) - 1, "lockstep": len(paces) - 1}
    return states + [rank(n, ranks, **own | last) for n in (ranks - 2, ranks - 1)]


def test_a_replica_that_is_slower_than_its_load_explains_is_named_whole():
    verdict = slow_rank(replicas(pace(), pace(), pace(0.06)))
    assert (verdict.condition, verdict.severity, verdict.value) == ("slow_rank", "warning", pytest.approx(3))
    assert verdict.summary == (
        "Slower than other replicas: ranks 4-5. A step of 8 tokens takes 60 ms; its load explains 20 ms."
    )


def test_copies_of_a_model_are_compared_and_go_by_their_processes():
    assert "pid 101." in slow_rank([rank(0), rank(1, paces=[pace(0.06)])]).summary


def test_a_rank_that_the_others_wait_for_is_the_one_with_the_shortest_steps():
    states = [rank(number, 4, paces=[pace(0.02 if number == 2 else 0.07)]) for number in range(4)]
    assert slow_rank(states).summary == (
        "Late for each step: rank 2. A step of 8 tokens takes 20 ms there, and 70 ms in ranks that wait."
    )


def test_a_slow_gpu_among_tensor_parallel_ranks_shows_in_its_experts_though_all_steps_are_equally_long():
    def shards(*seconds):
        return [rank(number, 3, expert_paces=(pace(own),)) for number, own in enumerate(seconds)]

    assert slow_rank(shards(0.002, 0.003, 0.002)) is None
    assert slow_rank(shards(0.002, 0.008, 0.002)).summary == (
        "Slow in the experts: rank 1. For 8 tokens they take 16 ms, and 4 ms in other ranks."
    )


def test_a_slow_rank_is_held_until_it_has_clearly_recovered():
    assert slow_rank(replicas(pace(), pace(0.035))) is None
    assert slow_rank(replicas(pace(), pace(0.035)), held=True).threshold == 1.5
    assert slow_rank(replicas(pace(), pace(0.025)), held=True) is None


def test_only_the_size_of_its_latest_steps_counts():
    recovered = [pace(0.06, age=300), pace(0.03, tokens=32)]
    assert slow_rank([rank(0, paces=[pace(), pace(0.03, tokens=32)]), rank(1, paces=recovered)]) is None


def other_stage(state):
    return replace(state, identity=replace(state.identity, model=identity(layers=[2, 3]).model))


@pytest.mark.parametrize(
    "states",
    [
        pytest.param(replicas(pace(), pace(0.06, context=8000)), id="longer contexts"),
        pytest.param(replicas(pace(), pace(0.06, tokens=15)), id="more tokens"),
        pytest.param(replicas(pace(), pace(0.5, tokens=512)), id="another size"),
        pytest.param(replicas(pace(context=0), pace(0.06, context=0)), id="unknown contexts"),
        pytest.param(replicas(pace(), pace(0.06, steps=10)), id="a few slow steps"),
        pytest.param(replicas(pace(age=900), pace(0.06)), id="a peer that has long been idle"),
        pytest.param(replicas(pace(0.001), pace(0.004)), id="jitter"),
        pytest.param(replicas(pace(), pace(0.06), hardware="another"), id="other hardware"),
        pytest.param(replicas(pace(), pace(0.06), paused=True), id="paused"),
        pytest.param(replicas(pace(0.005), pace(), pace()), id="one fast replica"),
        pytest.param([rank(0, 2), rank(1, 2, paces=[pace(0.06)], replica=1)], id="waiting for a busier replica"),
        pytest.param([rank(0, 2), other_stage(rank(1, 2, paces=[pace(0.06)]))], id="pipeline stages"),
        pytest.param([rank()], id="alone"),
    ],
)
def test_what_is_no_slow_rank(states):
    assert slow_rank(states) is None
