import numpy as np
import pytest

from moescope.formats import open_routing
from moescope.routing.cache import DECAY, MissCurve, Popularity, ranking
from moescope.routing.steps import Steps


def steps_of(counts, top_k=1):
    each = np.ones(len(counts), int)
    return Steps(counts, counts.sum(axis=2) // top_k, each, each)


def skewed(steps, layers, experts, tokens, seed=0):
    random = np.random.default_rng(seed)
    return random.multinomial(tokens, random.dirichlet(np.full(experts, 0.7), layers), (steps, layers))


def simulated(counts):
    """The miss ratio at every size, from the policy's definition and with none of its code."""
    scores, misses = np.zeros(counts.shape[1:]), np.zeros(counts.shape[2] + 1)
    for step in counts.astype(float):
        by_rank = np.take_along_axis(step, np.argsort(-scores, axis=1, kind="stable"), axis=1).sum(axis=0)
        misses += [by_rank[size:].sum() for size in range(len(misses))]
        scores = DECAY * scores + step / step.sum(axis=1).max()
    return misses / misses[0]


def predicted(steps, at_once=25, **options):
    curve = MissCurve(*steps.counts.shape[1:], **options)
    for start in range(0, len(steps), at_once):
        curve.feed(steps[start : start + at_once])
    return curve.ratios()


@pytest.mark.parametrize("at_once", [1, 7, 1000])
@pytest.mark.parametrize("tokens", [1, 8, 512])
def test_the_curve_is_that_of_a_simulated_cache_however_the_steps_arrive(tokens, at_once):
    counts = skewed(100, 3, 16, tokens)
    assert predicted(steps_of(counts), at_once) == pytest.approx(simulated(counts), abs=1e-3)


@pytest.mark.parametrize("tokens", [1, 8, 512])
def test_a_model_large_enough_to_be_sampled_stays_within_half_a_point_on_real_routing(test_data, tokens):
    recording = open_routing(test_data / "traces" / "esft-lite-law.npz")
    counts = np.concatenate([batch.counts for batch in recording.steps(tokens)])[:3000]
    curve = MissCurve(*counts.shape[1:], window=None)
    curve.stride = 8 if tokens < 512 else 1  # that of 61 x 256; the trace has only 17 steps of 512
    curve.feed(steps_of(counts, 6))
    assert curve.ratios() == pytest.approx(simulated(counts), abs=0.005)


def test_sampling_does_not_lose_a_rare_prefill():
    counts = np.zeros((400, 32, 256), np.uint16)
    counts[:, :, 0] = 1
    counts[203] = 8
    ratios = predicted(steps_of(counts))
    assert ratios[1] == pytest.approx(255 * 8 / (256 * 8 + 399), abs=0.005)


def test_the_curve_follows_recent_traffic():
    counts = np.concatenate([np.ones((200, 1, 8), int), np.tile([0, 0, 0, 0, 0, 0, 0, 8], (200, 1, 1))])
    assert predicted(steps_of(counts), window=4)[1] == 0
    assert predicted(steps_of(counts), window=None)[1] == pytest.approx(7 / 16, abs=0.01)


def test_nothing_is_predicted_without_single_steps():
    steps = steps_of(skewed(4, 2, 8, 16))
    curve = MissCurve(2, 8)
    for unusable in (
        steps[:0],
        steps_of(steps.counts * 0),
        Steps(steps.counts, steps.tokens, steps.phase, np.zeros(4)),
    ):
        curve.feed(unusable)
    assert np.isnan(curve.ratios()).all()


def test_merged_records_teach_the_policy_but_are_not_judged():
    counts = np.tile([0, 0, 0, 1], (3, 1, 1)) * np.array([50, 1, 1])[:, None, None]
    steps = Steps(counts, counts.sum(axis=2), np.ones(3, int), np.array([50, 1, 1]))
    assert predicted(steps).tolist() == [1, 0, 0, 0, 0]


def test_experts_that_were_long_idle_rank_by_number():
    popularity = Popularity(4)
    popularity.update(np.array([[0, 0, 5, 1]]), np.array([6]), np.array([1]))
    assert ranking(popularity.scores).tolist() == [2, 3, 0, 1]
    popularity.update(np.array([[0, 9, 0, 0]]), np.array([9]), np.array([100_000]))
    assert ranking(popularity.scores).tolist() == [1, 0, 2, 3]
