import numpy as np

from moescope.monitor.samples import LoadSamples
from tests.support.agent import identity, random_steps


def test_a_large_step_is_a_sample_and_small_ones_add_up_across_batches():
    model = identity().model  # A sample has at least 32 tokens.
    samples, large, small = LoadSamples(model), random_steps(model, 3, 40), random_steps(model, 70, 1)
    for steps in (large, small[:20], small[20:]):
        samples.feed(0, steps, 0, 60)
    assert np.array_equal(samples.counts(), [*large.counts, small.counts[:32].sum(0), small.counts[32:64].sum(0)])


def test_samples_stay_within_a_mebibyte_and_cover_the_window_and_every_rank():
    model = identity(range(61), 256, 8).model
    samples, steps = LoadSamples(model), random_steps(model, 20, 256)
    for second in range(120):
        for rank in range(4):
            steps.counts[:, 0, :2] = second, rank
            samples.feed(rank, steps, second, 60)
        samples.expire(second - 60)
    seconds, ranks = samples.counts()[:, 0, :2].T
    assert 56 <= len(samples) <= 64 and samples.counts().nbytes <= 1 << 20
    assert np.diff([59, *seconds, 119]).max() <= 6 and np.bincount(ranks).min() >= 8
    samples.expire(120)
    assert not samples
