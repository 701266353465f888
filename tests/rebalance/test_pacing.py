from moescope_rebalance.pacing import Pacing


def test_a_settled_action_wakes_for_new_layers_or_its_review():
    pacing = Pacing()
    pacing.rest(0, 10)
    pacing.settle(0, 300, {1, 2})
    assert [pacing.is_due(*call) for call in ((5, {3}), (20, {1}), (20, {1, 3}), (301, {1}))] == [0, 0, 1, 1]
    pacing.is_due(30, ())
    assert pacing.is_due(31, {1})
