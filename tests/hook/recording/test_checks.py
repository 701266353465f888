import numpy as np
import pytest
import torch

from moescope.exchange.checks import new_check_id, read_sketches
from moescope.exchange.rank import Identity
from moescope.hook.recording import staging as staging_module
from moescope.hook.recording.checks import CheckRows, find_checks
from moescope.hook.recording.recomputation import RoutingRule
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.sketch import sketch_logits
from moescope.hook.recording.staging import Staging
from moescope.routing.placement import Placement
from moescope.routing.steps import PREFILL
from tests.support.graphs import facts, staged
from tests.support.models import published

MODEL, ID = facts(layers=2, experts=256, top_k=2), new_check_id()


def logits_of(tokens, seed=0):
    return torch.randn(tokens, 256, generator=torch.Generator().manual_seed(seed))


def step(staging, logits, *checks, recomputed=()):
    tokens = len(logits)
    begun = staging.begin(tokens, checking=bool(checks))
    for row in range(2):
        staging.write_logits(row, logits) if row in recomputed else staging.write(row, logits.topk(2).indices, logits)
    staging.end(begun, PREFILL, tokens, tokens, checks=checks, scheduled=tokens, inputs=torch.arange(tokens))


def results(folder, recorder):
    recorder.close()
    return published(folder)[0].totals, read_sketches(folder, recorder.instance, ID, MODEL)


def counts(logits):
    return np.bincount(logits.topk(2).indices.flatten(), minlength=256).tolist()


@pytest.mark.parametrize("recomputed", [(), (1,)])
@pytest.mark.parametrize("replayed", [True, False])
def test_a_check_in_chunks_among_users_is_kept_whole_and_not_counted(folder, replayed, recomputed):
    rules = dict.fromkeys(recomputed, RoutingRule())
    recorder, staging = staged(folder, MODEL, max_tokens=256, replayed=replayed, rules=rules)
    check, users = logits_of(300), logits_of(20, seed=1)
    step(staging, check[:200], CheckRows(ID, range(200), 0), recomputed=recomputed)
    mixed = torch.cat([users[:5], check[200:], users[5:]])
    step(staging, mixed, CheckRows(ID, range(5, 105), 200), recomputed=recomputed)
    step(staging, check[:1], CheckRows(ID, range(1), None), recomputed=recomputed)

    totals, sketches = results(folder, recorder)
    assert totals.counts.tolist() == [counts(users)] * 2
    assert (totals.scheduled.tolist(), totals.step_buckets.sum()) == ([20, 20], 0)
    assert sketches.seen.sum(axis=1).tolist() == [300, 300] and sketches.seen[:, :300].all()
    for row in range(2):
        assert sketches.logits[row, :300] == pytest.approx(sketch_logits(check, "softmax").numpy(), abs=2e-3)
        assert np.sort(sketches.ids[row, :300]).tolist() == check.topk(2).indices.sort().values.tolist()


def test_a_step_too_large_to_keep_gives_an_even_sample_at_the_right_positions(folder, monkeypatch):
    monkeypatch.setattr(staging_module, "_LOGITS_BYTES", 0)
    recorder, staging = staged(folder, MODEL, max_tokens=2000)
    batch = logits_of(1500)
    step(staging, batch, CheckRows(ID, range(1000, 1300), 0))

    totals, sketches = results(folder, recorder)
    assert totals.counts[0].tolist() == counts(torch.cat([batch[:1000], batch[1300:]]))
    assert np.flatnonzero(sketches.seen[0]).tolist() == list(range(2, 300, 3))
    assert sketches.logits[0, 2:300:3] == pytest.approx(sketch_logits(batch[1002:1300:3], "softmax").numpy(), abs=2e-3)


def test_slots_become_experts_and_a_layer_without_logits_or_ids_is_not_seen(folder):
    model = facts(layers=3, experts=4, top_k=2)
    recorder = Recorder(Identity(model, "sglang", "sglang"), torch.device("cpu"), folder, slots=6)
    recorder.place(Placement(np.tile([3, 2, 1, 0, 3, -1], (3, 1)), 2))
    staging = Staging(recorder, 8, torch.device("cpu"))
    begun, ids = staging.begin(2, checking=True), torch.tensor([[0, 1], [4, 9]])
    staging.write(0, ids, torch.ones(2, 4))
    staging.write(1, ids, None)
    staging.end(begun, PREFILL, 2, 2, checks=[CheckRows(ID, range(2), 0)])
    recorder.close()

    sketches = read_sketches(folder, recorder.instance, ID, model)
    assert sketches.ids[0, :2].tolist() == [[3, 2], [3, -1]]
    assert sketches.seen[:, :3].tolist() == [[True, True, False], [False] * 3, [False] * 3]
    assert read_sketches(folder, recorder.instance, new_check_id(), model) is None


def test_a_long_request_under_a_checks_name_does_no_harm(folder):
    recorder, staging = staged(folder, MODEL, max_tokens=512)
    for position in (0, 500):
        step(staging, logits_of(500), CheckRows(ID, range(500), position))
    assert results(folder, recorder)[1].seen.all()
    assert (recorder.reports.error, recorder.reports.unavailable) == (None, {})


def test_a_checks_rows_are_found_and_cut_to_a_ranks_share():
    (check,) = find_checks(["user", f"cmpl-{ID}-0-1f2e", "moescope-check-mine"], [3, 10, 4], [None, 40, 0])
    assert check == (ID, range(3, 13), 40)
    assert check.within(range(8, 16), 0) == (ID, range(5), 45)
    assert check.within(range(8), 100) == (ID, range(103, 108), 40)
    assert not check.within(range(16, 24), 0).rows and not check.within(range(2), 0).rows


def test_only_logits_that_are_not_finite_give_such_a_sketch():
    logits = logits_of(5)
    logits[0, 3], logits[1, 3], logits[2, 3], logits[3, 3] = torch.nan, torch.inf, -torch.inf, 1e20
    assert sketch_logits(logits, "softmax").isfinite().all(1).tolist() == [False, False, True, True, True]
    scores = sketch_logits(logits[4].softmax(0), "probabilities")
    assert scores == pytest.approx(sketch_logits(logits[4] + 7, "softmax"), abs=2e-3)
