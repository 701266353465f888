"""Healthy routing raises no warning, however its traffic changes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from moescope.formats import open_routing
from moescope.health.judge import Judge
from moescope.hook.recording.recomputation import SAMPLE_ROWS
from moescope.routing.tally import Tally
from moescope.settings.conditions import ConditionSettings
from tests.support.granite_traffic import UNSEEN, captured
from tests.support.healthy_mixes import false_warnings, real_mix
from tests.support.traffic import Router, alarms, history, judged

SHAPES = [(8, 8, 1), (16, 8, 2), (8, 16, 4), (8, 64, 1), (8, 128, 8), (6, 256, 8)]


@pytest.mark.parametrize("step_tokens", [1, 32, 512])
def test_real_traces_alone_and_after_each_other(test_data, step_tokens):
    traces = {path.stem: open_routing(path) for path in sorted((test_data / "traces").glob("*.npz"))}
    blocks = {
        name: [Tally.of(block) for steps in trace.steps(step_tokens) for block in steps.blocks(256)]
        for name, trace in traces.items()
    }
    pairs = [(a, b) for a, b in itertools.product(traces, traces) if traces[a].model.layers == traces[b].model.layers]
    assert len(pairs) >= 21
    for first, second in pairs:
        judge = Judge(traces[first].model, "adaptive", ConditionSettings())
        for block in blocks[first] + blocks[second]:
            judge.feed(block)
            assert alarms(judge.verdicts) == [], (first, second)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("skew", [0.05, 0.6])
def test_changes_of_traffic(shape, skew):
    router = Router(*shape, seed=1, skew=skew)
    first, second, third = (router.traffic(4500, kind, size) for kind, size in enumerate((512, 2048, 100)))
    stream = first + second + third + first
    assert history(stream, 512) == []
    assert history(stream.as_trace(), 512) == []


def test_a_change_of_traffic_is_a_note():
    router = Router(8, 32, 4)
    held = [judge.verdicts for _, judge in judged(router.traffic(8192) + router.traffic(4096, kind=1))]
    assert not any(held[:32])
    assert [(verdict.condition, verdict.severity) for verdict in held[-1]] == [("drift", "info")]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("words", [1, 12, 50])
def test_a_request_that_loops(shape, words):
    router = Router(*shape, seed=2)
    prose = router.traffic(4200)
    assert history(prose + router.traffic(5000, loop=words) + prose, 512) == []


@pytest.mark.parametrize("block", [256, 30_000])
def test_a_repeated_token_from_the_start_and_beside_other_requests(block):
    router = Router(4, 32, 8)
    repeated, prose = router.traffic(30_000, loop=1), router.traffic(4096)
    beside = (prose + repeated[:4096])[np.random.default_rng(0).permutation(8192)]
    assert history(prose[:40] + repeated + prose + beside + prose, block) == []


def test_a_tenant_that_leaves_takes_its_experts_along_in_peace():
    router = Router(12, 64, 4, skew=0.6)
    both = (router.traffic(6000) + router.traffic(2000, kind=1))[np.random.default_rng(0).permutation(8000)]
    assert history(both + router.traffic(4096)) == []


def test_layers_that_get_few_tokens_or_none_are_not_dead():
    router = Router(6, 32, 4)
    stream = router.traffic(8192) + router.traffic(8192, kind=1)
    stream.ids[:, 0] = -1
    stream.ids[np.arange(len(stream)) % 3 > 0, 1] = -1
    stream.ids[6000:, 2] = -1
    assert history(stream.as_trace()) == []


@pytest.mark.parametrize("profile", ["adaptive", "fixed"])
def test_a_few_tokens_are_not_judged(profile):
    *_, (_, judge) = judged(Router(4, 256, 8).traffic(400), 1, profile)
    assert (judge.judged, judge.verdicts) == (False, [])
    assert np.isnan(judge.drift).all()


@pytest.mark.parametrize("step_tokens", [1024, 2048, 8192])
def test_steps_that_are_counted_from_a_sample_of_their_tokens(step_tokens):
    router, random = Router(12, 256, 8, skew=0.8), np.random.default_rng(0)
    stream = router.traffic(16384) + router.traffic(16384, kind=1)
    judge, stride = Judge(stream.model, "adaptive", ConditionSettings()), step_tokens // SAMPLE_ROWS
    for start, tally in zip(itertools.count(0, step_tokens), stream.blocks(step_tokens)):
        picks = start + np.arange(SAMPLE_ROWS) * stride + random.integers(stride, size=SAMPLE_ROWS)
        judge.feed(replace(tally, counts=stream[picks].tally().counts * stride))
        assert not alarms(judge.verdicts)
    assert judge.ready


@pytest.mark.slow
@pytest.mark.granite
def test_a_language_that_heats_one_expert_of_granites_last_layers():
    streams, random = list(captured(UNSEEN).values()), np.random.default_rng(0)
    assert [verdict for _ in range(8) for verdict in false_warnings(real_mix(streams, 125_000, random))] == []
