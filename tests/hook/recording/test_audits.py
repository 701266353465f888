"""What the recorder examines token by token: routes, positions, and whether tokens keep their experts."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from moescope.exchange.reader import Reader
from moescope.exchange.reports import TuningReport
from moescope.hook.recording import arena, entropy, excerpts
from moescope.hook.recording.checks import CheckRows
from moescope.hook.recording.excerpts import Positions
from moescope.hook.recording.recomputation import RoutingRule
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.signatures import signatures
from moescope.routing.agreement import LAYERS
from moescope.routing.audit import RouteLimits
from moescope.routing.placement import Placement
from moescope.routing.steps import PREFILL
from tests.support.agent import identity
from tests.support.graphs import facts, staged
from tests.support.models import published

CPU = torch.device("cpu")
DEPTH, EXPERTS, TOP_K, VOCABULARY = LAYERS + 1, 16, 2, 200
KEPT, LOST = 0.9, 0.4  # Agreement is above the first with the same weights, and below the second with others.
STEERED = TuningReport("", "", ("tau",), None, "", "", {})


@pytest.fixture(autouse=True)
def frozen_clock(monkeypatch):
    """An infinitely fast engine, which gets the thinnest samples."""
    for module in (entropy, excerpts):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": staticmethod(lambda: -1.0)}))


@pytest.fixture
def make(folder):
    with contextlib.ExitStack() as recorders:
        who = identity(range(DEPTH), EXPERTS, TOP_K)
        yield lambda **options: recorders.enter_context(contextlib.closing(Recorder(who, CPU, folder, **options)))


def logits_of(tokens, weights=0):
    """[L, T, E] of a model that routes mostly by token, and a little by its context."""
    own = torch.randn(DEPTH, VOCABULARY, EXPERTS, generator=torch.Generator().manual_seed(weights))[:, tokens]
    return own + 0.2 * torch.randn(own.shape, generator=torch.Generator().manual_seed(int(tokens.sum())))


def text(tokens, seed=0):
    return torch.randint(VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(seed))


def serve(recorder, tokens, size=512, weights=0, change=lambda ids: ids, **known):
    """What the recorder adds to its totals over these tokens, in steps of `size`."""
    before, chosen = totals(recorder), logits_of(tokens, weights).topk(TOP_K).indices
    for number, (own, ids) in enumerate(zip(tokens.split(size), chosen.split(size, 1), strict=True)):
        recorder.end(recorder.begin(len(own)), PREFILL, change(ids.clone()), **{"inputs": own} | known)
        if number % 100 == 0:  # A full ring would merge steps.
            recorder.flush()
    return totals(recorder) - before


def totals(recorder):
    recorder.flush()
    (state,) = published(recorder.folder)
    assert not state.reports.error and not state.reports.unavailable
    return state.totals


def agreement(tally):
    return tally.kept.sum() / tally.compared.sum()


def repeated_in(row):
    def change(ids):
        ids[row, :, 1] = ids[row, :, 0]
        return ids

    return change


@pytest.mark.parametrize("size", [1, 7, 64, 5000])
@pytest.mark.parametrize("form", [lambda ids: ids, list], ids=["staged", "by layer"])
def test_an_expert_taken_twice_is_found_in_its_layer(make, size, form):
    tally = serve(make(), text(max(size, 1024)), size, change=lambda ids: form(repeated_in(3)(ids)))
    assert tally.audited.min() >= 7
    assert tally.invalid.tolist() == (tally.audited * (np.arange(DEPTH) == 3)).tolist()


def test_each_layer_has_its_own_limits_and_one_without_any_is_not_audited(make):
    limits = [None, RouteLimits(EXPERTS // 2, 1), *[RouteLimits()] * (DEPTH - 2)]
    tally = serve(make(limits=limits), text(1024), change=repeated_in(0))
    assert (tally.audited > 0).tolist() == [False] + [True] * (DEPTH - 1)
    assert np.flatnonzero(tally.invalid).tolist() == [1]


def test_padding_and_a_layer_that_was_not_seen_are_not_audited(make):
    def change(ids):
        ids[:, 256:] = 0
        return [None, *ids[1:]]

    tally = serve(make(), text(2048), change=change, valid=torch.arange(512) < 256)
    assert tally.audited[0] == 0 < tally.audited[1] and not tally.invalid.any()


def test_physical_ids_are_judged_as_the_experts_that_their_slots_hold(make):
    recorder, in_order = make(slots=2 * EXPERTS), torch.arange(EXPERTS).repeat(DEPTH, 2)
    recorder.place(Placement(in_order.numpy(), 2))
    serve(recorder, text(8192))
    recorder.place(Placement(in_order.flip(1).numpy(), 2))
    moved = serve(recorder, text(2048, 1), change=lambda ids: 2 * EXPERTS - 1 - ids)
    assert agreement(moved) > KEPT and moved.audited.all() and not moved.invalid.any()
    both_copies = serve(recorder, text(512), change=lambda ids: ids[..., :1] + torch.tensor([0, EXPERTS]))
    assert both_copies.invalid.tolist() == both_copies.audited.tolist()


def test_every_part_of_a_long_prompts_positions_is_examined_in_turn(make):
    positions = torch.arange(6000)
    positions[5000:] -= 100
    tally = serve(make(), text(18_000), 6000, positions=Positions(positions, torch.tensor([0, 3000, 6000])))
    assert (tally.positions_audited[0], tally.positions_invalid[0]) == (6000 - 4, 1)


@pytest.mark.parametrize("size", [1, 5, 64, 512, 2048])
def test_tokens_keep_their_experts_until_the_weights_are_wrong(make, size):
    recorder = make()
    serve(recorder, text(6144), size)
    healthy, damaged = serve(recorder, text(2048, 1), size), serve(recorder, text(2048, 2), size, weights=1)
    assert agreement(healthy) > KEPT and agreement(damaged) < LOST
    assert (healthy.compared > 0).tolist() == [True] * LAYERS + [False]
    assert healthy.compared[0] / TOP_K > 200  # The table counts a token once in 128.


def test_a_reload_starts_a_new_table_from_its_first_step(make):
    recorder = make()
    serve(recorder, text(8192))
    recorder.relabel(replace(recorder.identity.model, digests=()))
    assert agreement(serve(recorder, text(8192, 1), weights=1)) > KEPT


def test_steered_steps_are_neither_audited_nor_learned(make):
    recorder = make()
    recorder.reports.steering = STEERED
    steered = serve(recorder, text(8192), weights=1, change=repeated_in(0))
    recorder.reports.steering = None
    assert not steered.audited.any() and not steered.compared.any()
    assert agreement(serve(recorder, text(8192, 1))) > KEPT


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        pytest.param({"first_stage": False}, text(512), id="a later stage"),
        pytest.param({}, torch.full((512,), 7), id="an image's placeholders"),
        pytest.param({}, signatures(logits_of(text(512))[0]), id="signatures"),
        pytest.param({}, None, id="unknown input"),
    ],
)
def test_the_table_follows_only_real_tokens_in_the_first_layers(make, options, inputs):
    assert not serve(make(**options), text(512).repeat(16), inputs=inputs).compared.any()


def test_a_shards_tokens_are_matched_with_its_own_rows(make):
    recorder = make()
    serve(recorder, text(8192))
    tokens = text(512, 1)
    assert agreement(serve(recorder, tokens.repeat(6), inputs=tokens[256:], first_row=256)) > KEPT


def test_a_step_of_unknown_input_adds_to_neither_side_of_variety(make):
    recorder = make()
    with recorder._publisher._busy:  # Both steps go into one batch.
        for inputs in (torch.full((512,), 7), None):
            recorder.end(recorder.begin(512), PREFILL, logits_of(text(512)).topk(TOP_K).indices, inputs=inputs)
    tally = totals(recorder)
    assert (tally.tokens[0], tally.inputs[0], tally.distinct[0]) == (1024, 512, 1)


def test_a_full_arena_costs_excerpts_until_they_are_read_and_spoils_none(make, monkeypatch):
    monkeypatch.setattr(arena, "_BYTES", 64_000)  # Room for two steps.
    recorder = make()
    rounds = [serve(recorder, text(8192, seed)) for seed in range(8)]
    assert all(tally.audited.all() and not tally.invalid.any() for tally in rounds)
    assert agreement(rounds[-1]) > KEPT


def staged_steps(staging, tokens, write, weights=0, **known):
    for own in tokens.split(512):
        step = staging.begin(len(own))
        for row, logits in enumerate(logits_of(own, weights)):
            write(row, logits)
        staging.end(step, PREFILL, len(own), len(own), inputs=own, **known)


def test_a_checks_rows_are_left_out(folder):
    recorder, staging = staged(folder, facts(DEPTH, EXPERTS, TOP_K), max_tokens=512)

    def write(row, logits):
        ids = logits.topk(TOP_K).indices
        ids[:256] = 0
        staging.write(row, ids, logits)

    positions = Positions(torch.arange(512) * (torch.arange(512) >= 256), [0, 256])
    staged_steps(staging, text(8192), write, checks=[CheckRows("a", range(256), None)], positions=positions)
    tally = totals(recorder)
    recorder.close()
    assert agreement(tally) > KEPT and tally.audited.all() and not tally.invalid.any()
    assert (tally.positions_audited[0], tally.positions_invalid[0]) == (16 * 255, 0)


def test_recomputed_routes_feed_the_table_but_prove_nothing_about_the_kernels_ids(folder):
    rules = dict.fromkeys(range(DEPTH), RoutingRule())
    recorder, staging = staged(folder, facts(DEPTH, EXPERTS, TOP_K), max_tokens=512, rules=rules)
    staged_steps(staging, text(16_384), staging.write_logits)
    tally = totals(recorder)
    staged_steps(staging, text(4096, 1), staging.write_logits, weights=1)
    assert agreement(totals(recorder) - tally) < LOST
    recorder.close()
    assert agreement(tally) > KEPT and not tally.audited.any()


@pytest.mark.parametrize("experts", [8, 256])
@pytest.mark.parametrize("size", [1, 3, 8, 17, 20, 32, 48, 64, 100, 128])
def test_any_128_tokens_have_about_8_rows_whose_logits_are_examined(experts, size):
    sampler = entropy.Sampler(experts)
    rows = [len(range(size)[sample.rows]) if (sample := sampler.pick(size)) else 0 for _ in range(2000)]
    assert np.convolve(rows, np.ones(-(-128 // size)), "valid").min() >= (
        5 if 16 < size < 24 else 8
    )  # a third of those


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("size", [32, 64, 100, 256])
def test_staged_logits_are_examined_as_densely(folder, size, replayed):
    recorder, staging = staged(folder, facts(1, EXPERTS, TOP_K), max_tokens=512, replayed=replayed)
    logits = torch.full((size, EXPERTS), torch.nan)
    for _ in range(32):
        step = staging.begin(size)
        staging.write(0, logits.topk(TOP_K).indices, logits)
        staging.end(step, PREFILL, size, size)
    recorder.close()
    (update,) = Reader(folder).poll().updates
    nonfinite = np.concatenate([batch.steps.nonfinite[:, 0] for batch in update.batches])
    assert np.convolve(nonfinite, np.ones(-(-128 // size)), "valid").min() >= 8


def test_the_samples_in_between_find_nan_and_leave_the_entropy_alone(make):
    recorder, logits = make(), torch.zeros(DEPTH, 64, EXPERTS)
    logits[2, :, 5] = torch.nan
    for _ in range(16):
        step = recorder.begin(64)
        sampled = step.sample and logits[:, step.sample.rows]
        recorder.end(step, PREFILL, logits.topk(TOP_K).indices, sampled)
    tally = totals(recorder)
    (update,) = Reader(recorder.folder).poll().updates
    nonfinite = np.concatenate([batch.steps.nonfinite for batch in update.batches])
    assert nonfinite[:, 2].reshape(8, 2).any(axis=1).all() and not np.delete(nonfinite, 2, axis=1).any()
    assert tally.entropy_weight[0] == 1024 and tally.entropy[0] / 1024 == pytest.approx(np.log(EXPERTS))
