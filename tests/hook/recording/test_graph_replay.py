"""The hook under CUDA graph replay. Each test also runs on the CPU, on a stand-in that skips the layers' Python too."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch

from moescope.hook.steering.router import Steering
from moescope.routing.tuning import Tuning
from tests.support.graphs import Decoder, capture, facts, recorded_step, staged
from tests.support.models import published

MODEL = facts()
SIZES = (1, 8, 32, 1024)  # of the graphs; a batch is padded to the next, and the last is counted on the device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def hook(folder, device):
    recorder, staging = staged(folder, MODEL, device, max(SIZES))
    yield recorder, staging
    recorder.close()


def states(tokens, device, seed=0):
    return torch.randn(tokens, 32, generator=torch.Generator().manual_seed(seed)).to(device)


@contextlib.contextmanager
def syncs_are_errors(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def test_counts_are_exact_under_replay_with_padding_and_no_sync(folder, device, hook):
    recorder, staging = hook
    decoder = Decoder(MODEL, device)
    graphs = {size: capture(partial(decoder, staging=staging), states(size, device)) for size in SIZES}
    batches = []
    for seed, tokens in enumerate([1, 5, 32, 8, 2, 17, 1] * 50 + [1000, 3, 700]):  # More steps than the ring has slots.
        size = min(size for size in SIZES if size >= tokens)
        batches.append((tokens, states(size, device, seed), torch.arange(tokens).to(device)))

    chosen = []
    with syncs_are_errors(device):
        for tokens, batch, inputs in batches:
            _, ids = recorded_step(staging, graphs[len(batch)], batch, tokens, inputs)
            chosen.append(torch.stack(ids)[:, :tokens])
    recorder.flush()

    (state,) = published(folder)
    assert not state.reports.error  # A sync would have been caught, and reported here.
    routes = torch.cat(chosen, 1).flatten(1).cpu().numpy()
    assert state.totals.counts.tolist() == [np.bincount(ids, minlength=MODEL.experts).tolist() for ids in routes]
    assert state.totals.tokens.tolist() == [sum(tokens for tokens, _, _ in batches)] * 3
    entropy = state.totals.entropy / state.totals.entropy_weight
    assert ((entropy > 1.5) & (entropy < np.log(MODEL.experts))).all()
    assert state.totals.step_seconds.sum() > 0


def test_steering_changes_a_captured_graph_and_reset_restores_every_bit(folder, device, hook):
    recorder, staging = hook
    decoder, batch = Decoder(MODEL, device), states(8, device)
    steering = Steering(MODEL, device, decoder.select)
    plain = capture(decoder, batch)(batch)[0].clone()
    graph = capture(partial(decoder, staging=staging, steering=steering), batch)
    bias = np.zeros((3, MODEL.experts), np.float32)
    bias[:, 5] = 3

    results = []
    for tuning in Tuning(), Tuning(MODEL.layers, tau=np.full(3, 2.0)), Tuning(MODEL.layers, bias=bias), Tuning():
        commit = steering.prepare(tuning)
        with syncs_are_errors(device):
            commit()
            output, ids = recorded_step(staging, graph, batch, 8)
            results.append((output.clone(), ids[0].clone()))
    recorder.flush()

    (neutral, ids), (tempered, tempered_ids), (_, biased_ids), (reset, _) = results
    assert torch.equal(neutral, plain) and torch.equal(reset, plain)
    assert not torch.equal(tempered, plain) and torch.equal(tempered_ids, ids)
    assert (biased_ids == 5).sum() > (ids == 5).sum()
    assert published(folder)[0].totals.counts[0, 5] == sum(int((ids == 5).sum()) for _, ids in results)
