"""Layers that leave their copies to the last one, in engines that do and do not overwrite what they handed over."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moescope.exchange.rank import Identity
from moescope.hook.recording.entropy import token_entropy
from moescope.hook.recording.recomputation import RoutingRule
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.staging import Staging
from tests.support.graphs import capture, facts, recorded_step
from tests.support.models import published

LAYERS, EXPERTS, TOP_K = 6, 16, 2
MODEL = facts(LAYERS, EXPERTS, TOP_K)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and operation.__name__ != "record_stream.default"
        return operation(*args, **(kwargs or {}))


class Engine:
    """Each layer's logits are its input, rolled by its number. A row of NaN is padding, and gets no expert."""

    def __init__(self, folder, device, overwrites=(), recomputed=(), without_logits=(), **options):
        self.folder, self.device = folder, device
        self.overwrites, self.recomputed, self.without_logits = overwrites, recomputed, without_logits
        self.recorder = Recorder(Identity(MODEL, "vllm", "vllm"), device, folder)
        rules = dict.fromkeys(recomputed, RoutingRule())
        self.staging = Staging(self.recorder, 1024, device, rules=rules, **options)
        self.kernels = []  # that the hook ran in each layer of the last pass
        self.served = []

    def __call__(self, states, start=0, layers=LAYERS):
        self.kernels = []
        for row in range(layers):
            self.layer(row, states, start)
        return ()

    def layer(self, row, states, start=0):
        logits = states.roll(row, 1).bfloat16()
        ids = logits.topk(TOP_K).indices.masked_fill(states[:, :1].isnan(), -1).int()
        with Kernels() as kernels:
            if row in self.recomputed:
                self.staging.write_logits(row, logits, start, sampled=not start)
            else:
                self.staging.write(row, ids, None if row in self.without_logits else logits, start, sampled=not start)
        self.kernels.append(kernels.count)
        if "ids" in self.overwrites:
            ids.masked_fill_(ids >= EXPERTS // 2, -1)  # as for the experts of another rank
        if "logits" in self.overwrites:
            logits.fill_(torch.nan)

    def batch(self, tokens, seed=0):
        """Without two equal logits in a row, even in bfloat16."""
        random = torch.Generator().manual_seed(seed)
        return (torch.rand(tokens, EXPERTS, generator=random).argsort() / 4).to(self.device)

    def serve(self, run, *sizes):
        for tokens in sizes:
            self.served.append(self.batch(tokens, seed=len(self.served) + 1))
            recorded_step(self.staging, run, self.served[-1], tokens)

    def assert_exact(self):
        self.recorder.close()
        (state,) = published(self.folder)
        assert not state.reports.error
        served = torch.cat(self.served).cpu()
        chosen = (served.roll(row, 1).topk(TOP_K).indices.flatten() for row in range(LAYERS))
        np.testing.assert_array_equal(state.totals.counts, [np.bincount(ids, minlength=EXPERTS) for ids in chosen])
        assert not state.totals.nonfinite.any()
        rows = [row for row in range(LAYERS) if row not in self.without_logits]
        entropy = state.totals.entropy[rows] / state.totals.entropy_weight[rows]
        assert entropy == pytest.approx(float(token_entropy(served[0], "softmax")), rel=1e-4)


@pytest.mark.parametrize(("overwrites", "each"), [((), 0), (["ids"], 1), (["logits"], 1), (["ids", "logits"], 1)])
@pytest.mark.parametrize("tokens", [1, 32])
def test_a_layer_adds_no_kernel_to_a_graph_and_one_if_the_engine_overwrites(folder, device, overwrites, each, tokens):
    engine = Engine(folder, device, overwrites)
    graph = capture(engine, engine.batch(tokens))

    assert engine.kernels == [each] * (LAYERS - 1) + [each + 4]
    engine.serve(graph, *[tokens] * 20)
    engine.assert_exact()


@pytest.mark.parametrize(("overwrites", "each"), [((), 0), (["logits"], 1)])
def test_recomputed_layers_and_those_without_logits_are_deferred_too(folder, device, overwrites, each):
    engine = Engine(folder, device, overwrites, recomputed=[2, 3, 5], without_logits=[0])
    graph = capture(engine, engine.batch(8))

    assert engine.kernels[:-1] == [0, each, each, each, each]
    engine.serve(graph, 8, 8, 8)
    engine.assert_exact()


def test_a_warm_up_of_nothing_but_padding_proves_nothing(folder, device):
    engine = Engine(folder, device, ["ids"])
    graph = capture(engine, engine.batch(8) * torch.nan)

    engine.serve(graph, 8, 8)
    engine.assert_exact()


def test_one_large_pass_of_real_tokens_vouches_for_the_ids_of_sizes_that_are_not_warmed_up(folder, device):
    """That is how vLLM starts."""
    engine = Engine(folder, device)
    engine(engine.batch(1024))
    capture(engine, engine.batch(16) * torch.nan)
    graph = capture(engine, engine.batch(8) * torch.nan, warm_up=False)

    assert engine.kernels[:-1] == [0] * (LAYERS - 1)
    engine.serve(graph, 8, 8)
    engine.assert_exact()


def test_one_trial_that_shows_overwriting_outweighs_any_that_do_not(folder, device):
    engine = Engine(folder, device, ["ids"])
    engine(engine.batch(4))
    engine.overwrites = ()
    capture(engine, engine.batch(16))

    assert engine.kernels[:-1] == [1] * (LAYERS - 1)
    engine.recorder.close()


@pytest.mark.parametrize("why", ["no trial", "a pass without its last layer", "not allowed", "the variable"])
def test_each_layer_copies_at_once_where_deferring_is_unproven_or_ruled_out(folder, device, monkeypatch, why):
    if why == "the variable":
        monkeypatch.setenv("MOESCOPE_PLAIN_COPIES", "1")
    engine = Engine(folder, device, ["ids", "logits"], defers=why != "not allowed")
    if why == "a pass without its last layer":
        engine(engine.batch(8), layers=LAYERS - 1)
    graph = capture(engine, engine.batch(8), warm_up=why != "no trial")

    assert engine.kernels == [2] * LAYERS
    engine.serve(graph, 8, 8)
    engine.assert_exact()


def test_a_kernel_that_copies_wrongly_is_found_in_the_trial(folder, device, monkeypatch):
    engine, stack = Engine(folder, device), torch.stack
    with monkeypatch.context() as patch:
        patch.setattr(torch, "stack", lambda tensors: stack(tensors).flip(-1))
        graph = capture(engine, engine.batch(8))

    assert engine.kernels == [2] * LAYERS
    engine.serve(graph, 8, 8)
    engine.assert_exact()


def test_microbatches_that_take_turns_in_the_layers_are_kept_apart(folder, device):
    engine = Engine(folder, device)

    def overlapped(states):
        for row in range(LAYERS):
            engine.layer(row, states[:4])
            engine.layer(row, states[4:], 4)
        return ()

    graph = capture(overlapped, engine.batch(8))
    assert engine.kernels[-2 * LAYERS : -2] == [0] * (2 * LAYERS - 2)
    for seed in (1, 2):
        engine.served.append(engine.batch(8, seed))
        step = engine.staging.begin(8)
        graph(engine.served[-1])
        engine.staging.end(step, 1, 8, 4)
    engine.assert_exact()


def test_graphs_of_one_layer_each_that_share_their_memory_count_exactly(folder, device):
    """That is how engines capture passes whose attention runs outside the graphs."""
    engine, pool = Engine(folder, device), torch.cuda.graph_pool_handle() if device.type == "cuda" else None
    engine(engine.batch(32))
    pieces = {
        size: [
            capture(partial(engine.layer, row), engine.batch(size), warm_up=False, pool=pool) for row in range(LAYERS)
        ]
        for size in (32, 8)
    }

    assert engine.kernels[-LAYERS:-1] == [0] * (LAYERS - 1)
    engine.serve(lambda states: [piece(states) for piece in pieces[len(states)]], 8, 32, 8, 32)
    engine.assert_exact()


def test_a_graph_does_not_hold_large_logits(folder, device):
    engine = Engine(folder, device)
    engine(engine.batch(8))
    gathered = torch.zeros(1 << 17, EXPERTS, device=device)
    ids = torch.zeros(8, TOP_K, dtype=torch.int32, device=device)

    def layer(logits):
        with Kernels() as kernels:
            engine.staging.write(0, ids, logits[:8])
        engine.kernels = [kernels.count]

    capture(layer, gathered, warm_up=False)
    assert engine.kernels == [2]
    engine.recorder.close()


@pytest.mark.parametrize(("overwrites", "each"), [((), 0), (["ids"], 1), (["ids", "logits"], 1)])
def test_an_engine_without_graphs_defers_after_a_trial_of_each_size(folder, overwrites, each):
    engine = Engine(folder, torch.device("cpu"), overwrites, replayed=False)
    engine.serve(engine, 1, 1, 300, 2, 1, 301, 40, 1)

    assert engine.kernels[:-1] == [each] * (LAYERS - 1)
    engine.assert_exact()


def test_a_step_without_its_last_layer_still_counts_the_others(folder):
    engine = Engine(folder, torch.device("cpu"), replayed=False)
    engine.serve(engine, 4)
    engine.serve(partial(engine, layers=LAYERS - 1), 4, 4)
    engine.serve(engine, 4)
    engine.recorder.close()

    assert published(folder)[0].totals.tokens.tolist() == [16] * (LAYERS - 1) + [8]
