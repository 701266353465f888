import math

from moescope.health.harm import grade


def test_a_rise_is_graded_from_each_threshold_on_and_a_nonfinite_one_is_the_worst():
    assert {grade(rise) for rise in (-2, 0, 0.149)} == {None}
    assert {grade(rise) for rise in (0.15, 0.99)} == {"model_suspect"}
    assert {grade(rise) for rise in (1, math.inf, math.nan)} == {"model_broken"}
