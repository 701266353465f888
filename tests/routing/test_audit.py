import numpy as np
import pytest

from moescope.routing.audit import RouteLimits, invalid_positions, invalid_routes

TWO_OF_FOUR_GROUPS = RouteLimits(groups=4, chosen_groups=2)


@pytest.mark.parametrize(
    ("ids", "limits", "invalid"),
    [
        ([7, 0, 3], None, False),
        ([3, 0, 3], None, True),
        ([0, 0, 0], None, True),
        ([1, 8, 2], None, True),
        ([-1, -1, -1], None, False),
        ([-1, 4, -1], None, False),
        ([4, -1, 4], None, True),
        ([8, 8, 2], RouteLimits(null_experts=True), False),
        ([2, 9, 2], RouteLimits(null_experts=True), True),
        ([6, 0, 7], TWO_OF_FOUR_GROUPS, False),
        ([6, 0, 2], TWO_OF_FOUR_GROUPS, True),
        ([6, -1, 2], TWO_OF_FOUR_GROUPS, False),
        ([6, 0, 3], RouteLimits(groups=3, chosen_groups=1), False),  # Such groups do not divide the experts.
        ([5], None, False),
        ([8], None, True),
    ],
)
def test_a_tokens_experts_are_distinct_exist_and_keep_to_their_groups(ids, limits, invalid):
    assert invalid_routes(np.array([[ids]]), 8, limits).tolist() == [[invalid]]


def test_the_narrow_unsigned_ids_of_a_trace_are_audited_alike():
    ids = np.array([[255, 0], [255, 255]], np.uint8)
    assert invalid_routes(ids, 256).tolist() == [False, True]
    assert invalid_routes(ids, 256, RouteLimits(1, 1, null_experts=True)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("positions", "starts", "packed", "expected"),
    [
        ([5, 6, 7, 0, 1, 90], [0, 3, 5], False, (3, 0)),
        ([0, 1, 2, 0, 1, 2], [0], False, (5, 1)),
        ([0, 1, 2, 0, 1, 2], [0], True, (4, 0)),
        ([0, 1, 0, 0, 0], [0], True, (1, 0)),
        ([0, 2, 4, 6], [0], True, (3, 3)),
        ([7, 7, 7], [0], True, (2, 2)),
        ([-1, -1, 0, 1, -1, 2], [0], False, (1, 0)),
        ([], [], False, (0, 0)),
    ],
)
def test_a_requests_positions_are_consecutive(positions, starts, packed, expected):
    assert invalid_positions(np.array(positions, int), np.array(starts, int), packed=packed) == expected
