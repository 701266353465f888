"""The rules here are written token by token. The engines' own routers are compared with in their plugins' tests."""

import numpy as np
import pytest
import torch

from moescope.hook.recording.recomputation import SAMPLE_ROWS, RoutingRule
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.staging import Staging
from moescope.routing.steps import PREFILL
from tests.support.agent import identity
from tests.support.models import published

CPU, EXPERTS, TOP_K, MOST = torch.device("cpu"), 32, 4, 8192
RANDOM = torch.Generator().manual_seed(0)
LOGITS = torch.randn(MOST, EXPERTS, generator=RANDOM) + torch.linspace(-1, 1, EXPERTS)
CORRECTION = torch.randn(EXPERTS, generator=RANDOM) / 5
RULES = [
    RoutingRule(),
    RoutingRule("sigmoid", CORRECTION),
    RoutingRule("softmax", CORRECTION / 10),
    RoutingRule("softmax", None, 4, 2),
    RoutingRule("sigmoid", CORRECTION, 8, 3),
    RoutingRule("sigmoid", -CORRECTION, 8, 3),
]


def expected(rule, logits):
    counts = np.zeros(EXPERTS, int)
    scores = logits.softmax(-1) if rule.scoring == "softmax" else logits.sigmoid()
    for token in (scores if rule.correction is None else scores + rule.correction).numpy():
        groups = np.arange(EXPERTS).reshape(rule.groups, -1)
        worth = np.sort(token[groups])[:, -1 if rule.correction is None else -2 :].sum(axis=1)
        allowed = groups[np.argsort(worth)[-rule.chosen_groups :]].ravel()
        counts[allowed[np.argsort(token[allowed])[-TOP_K:]]] += 1
    return counts


@pytest.fixture
def staging(folder):
    """One layer for each rule, and a last one that gives its ids."""
    recorder = Recorder(identity(range(len(RULES) + 1), EXPERTS, TOP_K), CPU, folder)
    yield Staging(recorder, MOST, CPU, rules=dict(enumerate(RULES)))
    recorder.close()


def run(staging, tokens, padded=None, rows=None, microbatches=1):
    """The step's own counts [L, E], and the rank's state."""
    recorder, padded = staging._recorder, padded or tokens
    recorder.flush()
    before = published(recorder.folder)[0].totals.counts
    step, size = staging.begin(tokens), padded // microbatches
    for start in range(0, padded, size):
        logits = LOGITS[start : start + size]
        for row in range(len(RULES)) if rows is None else rows:
            staging.write_logits(row, logits, start, sampled=not start)
        staging.write(len(RULES), logits.topk(TOP_K).indices, logits, start, sampled=not start)
    staging.end(step, PREFILL, tokens, size, scheduled=tokens)
    recorder.flush()
    (state,) = published(recorder.folder)
    assert not state.reports.error
    return state.totals.counts - before, state


@pytest.mark.parametrize(("tokens", "padded", "microbatches"), [(1, 8, 1), (300, 640, 2), (SAMPLE_ROWS, MOST, 1)])
def test_small_steps_are_exact_without_their_padding_also_after_a_sampled_one(staging, tokens, padded, microbatches):
    run(staging, 5000)
    counts, state = run(staging, tokens, padded, microbatches=microbatches)
    np.testing.assert_array_equal(counts, [expected(rule, LOGITS[:tokens]) for rule in (*RULES, RULES[0])])
    assert state.totals.sampled.all()


def test_a_layer_that_gives_logits_and_then_ids_counts_only_its_ids(staging):
    step, ids = staging.begin(40), torch.arange(TOP_K).expand(40, -1)
    staging.write_logits(0, LOGITS[:40])
    staging.write(0, ids, LOGITS[:40])
    staging.end(step, PREFILL, 40, 40)
    staging._recorder.flush()
    (state,) = published(staging._recorder.folder)
    assert state.totals.counts[0].tolist() == [40] * TOP_K + [0] * (EXPERTS - TOP_K)


def test_a_layer_that_writes_nothing_counts_nothing(staging):
    run(staging, 40)
    counts, state = run(staging, 40, rows=[1])
    assert counts.sum(axis=1).tolist() == [0, 160, 0, 0, 0, 0, 160]
    assert (state.reports.recomputed.layers, state.reports.recomputed.sampled_at) == (tuple(range(6)), None)


@pytest.mark.parametrize(("tokens", "microbatches"), [(SAMPLE_ROWS + 1, 1), (3001, 2), (MOST, 1)])
def test_a_large_step_keeps_its_total_and_its_shares_are_within_the_stated_error(staging, tokens, microbatches):
    truth = np.array([expected(rule, LOGITS[:tokens]) for rule in RULES]) / tokens
    error = np.sqrt(np.maximum(truth, 1 / SAMPLE_ROWS) * (1 - truth) / SAMPLE_ROWS)
    samples = [run(staging, tokens, MOST, microbatches=microbatches) for _ in range(16)]
    deviations = np.array([(counts[:-1] / tokens - truth) / error for counts, _ in samples])
    assert all((counts.sum(axis=1) == tokens * TOP_K).all() for counts, _ in samples)
    assert deviations.std() < 1.1 and (abs(deviations) > 3).mean() < 0.01
    assert abs(deviations.mean(axis=0)).max() < 1.2  # Each step takes other tokens.
    assert samples[-1][1].reports.recomputed.sampled_at
