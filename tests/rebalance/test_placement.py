import numpy as np
import pytest
from hypothesis import given, settings

from moescope.errors import MoescopeError
from moescope.formats import open_routing
from moescope.routing.placement import Placement
from moescope_rebalance.placement import Plan, plan
from tests.support.placements import assert_sound, moves_between, problems
from tests.support.planners import changing_loads, sglang_planner, vllm_planner

PROPERTIES = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@PROPERTIES
@given(problems())
def test_every_plan_holds_every_expert_once_per_device_and_keeps_groups_on_one_node(problem):
    loads, _, topology, anything = problem
    assert_sound(plan(loads, **topology).placement, loads.shape[1], **topology)
    revised = plan(loads, **topology, current=anything)
    assert_sound(revised.placement, loads.shape[1], **topology)
    assert revised.moves == moves_between(anything, revised.placement)


@PROPERTIES
@given(problems())
def test_a_revision_never_makes_a_layer_worse(problem):
    before, after, topology, _ = problem
    old = plan(before, **topology).placement
    new = plan(after, **topology, current=old).placement
    assert_sound(new, after.shape[1], **topology)
    assert (new.device_load(after).max(axis=1) <= old.device_load(after).max(axis=1)).all()


@pytest.mark.parametrize(("devices", "nodes"), [(32, 1), (72, 1), (144, 1), (32, 4), (144, 4)])
def test_unchanged_traffic_moves_nothing(devices, nodes):
    before, after = changing_loads(layers=8)
    topology = {"devices": devices, "slots": 288, "nodes": nodes, "groups": 8}
    first = plan(before, **topology).placement
    second = plan(after, **topology, current=first).placement
    assert plan(before, **topology, current=first).moves == 0
    assert plan(after, **topology, current=second).moves == 0


@pytest.mark.parametrize("current", [None, Placement.in_order(4, 64, 8)])
def test_load_that_is_already_balanced_gets_no_action_and_no_moves(current):
    loads = np.random.default_rng(0).permuted(np.tile(np.arange(1, 9) * 10_000, (4, 8, 1)), axis=2).reshape(4, 64)
    result = plan(loads, 8, current=current)
    assert (result.moves, result.before, result.after, result.worthwhile) == (0, 1, 1, False)
    assert np.array_equal(result.placement.slots, Placement.in_order(4, 64, 8).slots)


def test_balancedness_reduces_over_devices_and_not_layers():
    assert plan(np.array([[100, 200], [100, 200]]), 2).before == 0.75


@pytest.mark.parametrize(
    ("engine", "order"),
    [("vllm", "012345 670123"), ("sglang", "012345 670123"), ("trtllm", "012345 456701")],
)
def test_without_a_current_placement_a_plan_is_compared_with_the_engines_own_starting_order(engine, order):
    replaced = plan(np.arange(8)[None], 2, 12, engine=engine).replaced
    assert replaced.slots.tolist() == [list(map(int, order.replace(" ", "")))]


def test_one_swap_is_made_where_one_is_enough():
    loads = np.array([[9, 9, 1, 1, 5, 5, 4, 6]]) * 10_000
    result = plan(loads, 4, current=Placement.in_order(1, 8, 4))
    assert (result.moves, result.after, result.worthwhile) == (2, 1, True)
    assert result.placement.slots[0, 4:].tolist() == [4, 5, 6, 7]


def test_replicas_follow_the_hot_expert():
    loads = np.full((2, 16), 10_000)
    loads[0, 3] = loads[1, 12] = 200_000
    old = plan(loads, 4, 20).placement
    new = plan(loads[::-1], 4, current=old)
    assert [np.count_nonzero(row == hot) for row, hot in zip(new.placement.slots, (12, 3), strict=True)] == [4, 4]
    assert new.after > 0.95 > 0.6 > new.before


def test_a_plan_that_gains_little_and_copies_much_is_not_recommended():
    loads = np.rint(np.random.default_rng(0).normal(1, 0.07, (8, 64)) * 1e6)
    result = plan(loads, 8)
    assert 0.03 < result.saving < 0.06
    assert result.moved > 0.7
    assert f"copies {result.moved:.0%}" in result.objection
    assert plan(loads, 8, current=Placement.in_order(8, 64, 8)).worthwhile, "the same gain for few copies"


@pytest.mark.parametrize("routes", [200, 2_000, 20_000, 200_000])
def test_an_imbalance_that_is_only_chance_is_not_recommended(routes):
    loads = np.random.default_rng(0).multinomial(routes, np.full(64, 1 / 64), 24)
    assert not plan(loads, 8, current=Placement.in_order(24, 64, 8)).worthwhile


def test_one_short_prompt_is_too_little_to_plan_on(test_data):
    result = plan(open_routing(test_data / "traces" / "qwen3-30b-one-prompt.npz").tally().counts, 8)
    assert result.saving > 0.3
    assert "measure more traffic" in result.objection


@pytest.fixture(params=[vllm_planner, sglang_planner])
def peer(request):
    return request.param() or pytest.skip(f"no rig for {request.param.__name__}")


def against(peer, before, after, devices, slots, nodes):
    """Our plan and the peer's from scratch, then both after the change."""
    topology = devices, slots, nodes, 8
    fresh = plan(before, devices, slots, nodes=nodes, groups=8)
    revised = plan(after, devices, slots, nodes=nodes, groups=8, current=fresh.placement)
    theirs = peer(before.astype(float), *topology)
    again = Plan.of(after, theirs, peer(after.astype(float), *topology, theirs))
    assert fresh.after >= Plan.of(before, theirs, theirs).after - 0.001
    assert revised.after >= again.after - 0.005
    return (1 - fresh.after) / (1 - Plan.of(before, theirs, theirs).after), revised.moves / again.moves


@pytest.mark.rig
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("devices", "nodes", "imbalance", "moves"),
    [(32, 1, 0.1, 0.2), (72, 1, 0.2, 0.4), (144, 1, 1.01, 0.4), (32, 4, 1, 0.4), (72, 4, 1, 0.4), (144, 4, 1.01, 0.4)],
)
def test_it_matches_the_engines_planners_in_a_fraction_of_their_moves(peer, seed, devices, nodes, imbalance, moves):
    ratios = against(peer, *changing_loads(seed), devices, 288, nodes)
    assert ratios[0] <= imbalance
    assert ratios[1] <= moves


@pytest.mark.rig
@pytest.mark.parametrize(
    ("names", "slots"), [(("granite-code", "granite-english"), 40), (("esft-lite-intent", "esft-lite-law"), 72)]
)
def test_it_does_so_on_real_traces(peer, test_data, names, slots):
    loads = [open_routing(test_data / "traces" / f"{name}.npz").tally().counts for name in names]
    assert max(against(peer, *loads, 8, slots, 1)) <= 0.4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 0}, "--devices must be from 1"),
        ({"devices": 10**12}, "--devices must be from 1"),
        ({"slots": 12}, "use 16, 20"),
        ({"slots": 18}, "multiple of the 4 devices"),
        ({"slots": 68}, "twice: use --slots 64 or fewer"),
        ({"nodes": 3}, "--nodes must divide"),
        ({"groups": 5}, "--groups must divide"),
        ({"loads": np.zeros((2, 16))}, "no routes"),
        ({"loads": np.full((2, 16), np.nan)}, "finite"),
        ({"loads": -np.ones((2, 16))}, "0 or more"),
        ({"loads": np.ones((64, 8192))}, "up to 2896 slots"),
        ({"current": Placement.in_order(2, 16, 8)}, "not for 4 devices"),
        ({"current": Placement.in_order(3, 16, 4)}, "3 layers"),
        ({"current": Placement.in_order(2, 12, 4)}, "experts 0 to 15"),
        ({"current": Placement.in_order(2, 20, 4)}, "experts 0 to 15"),
    ],
)
def test_an_impossible_request_names_the_fix(arguments, message):
    with pytest.raises(MoescopeError, match=message):
        plan(**{"loads": np.ones((2, 16)), "devices": 4} | arguments)
