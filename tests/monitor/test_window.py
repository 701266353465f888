import numpy as np

from moescope.monitor.window import Window
from moescope.routing.tally import Tally


def test_the_window_is_the_sum_of_what_is_recent_and_exactly_nothing_after_it():
    random, window, added = np.random.default_rng(0), Window(1, 2), {}
    for now in range(200):
        if now < 150 and random.random() < 0.7:
            added[now] = random.random(1)
        window.advance(now, 20, Tally.zeros(1, 2).with_fields(entropy=added[now]) if now in added else None)
        recent = sum(value for at, value in added.items() if now - at <= 20)
        np.testing.assert_allclose(window.tally.entropy, recent)
