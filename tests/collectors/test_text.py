import math

import numpy as np

from moescope.collectors.metric import Histogram, Metric
from moescope.collectors.text import exposition
from tests.support.agent import parse

GAUGE = Metric("a_gauge", "gauge", 'Help with "quotes", a \\ and\na line break.', ("name",))


def test_labels_and_values_come_back_from_the_official_parser():
    values = {'%s "a" \\n {b}\n\n': 1e-300, "模型": 2.0**53, "up": math.inf, "down": -math.inf, "": np.float32(0.5)}
    samples = [GAUGE(7, "up"), GAUGE(math.nan, "unknown"), *(GAUGE(value, name) for name, value in values.items())]
    assert {labels["name"]: value for _, labels, value in parse(exposition(samples).decode())} == values


def test_a_histogram_is_cumulative_and_a_metric_may_have_no_labels():
    samples = [Metric("a", "histogram", "A.")(Histogram([0.5], [1, 2], 9)), Metric("b_total", "counter", "B.")(True)]
    assert exposition(samples).decode().splitlines() == [
        "# HELP a A.", "# TYPE a histogram", 'a_bucket{le="0.5"} 1.0', 'a_bucket{le="+Inf"} 3.0', "a_count 3.0",
        "a_sum 9.0", "# HELP b_total B.", "# TYPE b_total counter", "b_total 1.0",
    ]  # fmt: skip
