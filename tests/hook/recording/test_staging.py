import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moescope.hook.recording import host
from moescope.hook.recording.entropy import token_entropy
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.ring import Ring
from moescope.hook.steering.router import Steering
from moescope.routing.steps import DECODE, PREFILL
from tests.support.graphs import facts, staged
from tests.support.models import published

MODEL = facts(layers=2, experts=16, top_k=2)


def routed(tokens, seed=0, experts=16, top_k=2):
    logits = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(seed))
    return logits.topk(top_k).indices, logits


def counts(ids):
    return np.bincount(ids.flatten(), minlength=16).tolist()


def finish(folder, recorder):
    recorder.close()
    (state,) = published(folder)
    return state


@pytest.mark.parametrize("replayed", [True, False])
def test_warm_up_and_padding_count_for_nothing(folder, replayed):
    recorder, staging = staged(folder, MODEL, replayed=replayed)
    staging.write(0, *routed(64, seed=9))
    ids, logits = routed(8)
    logits[5:] = torch.nan

    step = staging.begin(5)
    for row in range(2):
        staging.write(row, ids, logits)
    staging.end(step, PREFILL, 5, 8)

    totals = finish(folder, recorder).totals
    assert totals.counts.tolist() == [counts(ids[:5])] * 2
    assert not totals.nonfinite.any()
    assert totals.entropy / totals.entropy_weight == pytest.approx(float(token_entropy(logits[:5], "softmax").mean()))


def test_a_layer_that_skips_a_step_does_not_repeat_its_last_one(folder):
    recorder, staging = staged(folder, MODEL)
    for rows in ([0, 1], [0]):
        step = staging.begin(4)
        for row in rows:
            staging.write(row, *routed(4))
        staging.end(step, DECODE, 4, 4, scheduled=4)

    totals = finish(folder, recorder).totals
    assert (totals.tokens.tolist(), totals.scheduled.tolist()) == ([8, 4], [8, 8])


def test_a_layer_without_logits_has_no_entropy_rather_than_an_even_one(folder):
    recorder, staging = staged(folder, MODEL)
    ids, logits = routed(4)
    step = staging.begin(4)
    staging.write(0, ids, None)
    staging.write(1, ids, logits)
    staging.end(step, DECODE, 4, 4)

    totals = finish(folder, recorder).totals
    assert totals.tokens.tolist() == [4, 4]
    assert totals.sampled.tolist() == [0, 4]


def test_columns_of_shared_experts_and_later_rewrites_of_the_ids_are_left_out(folder):
    recorder, staging = staged(folder, MODEL)
    ids, logits = routed(4)
    wide = torch.cat([ids, torch.full((4, 1), 16)], 1)
    step = staging.begin(4)
    staging.write(0, wide, torch.cat([logits, torch.full((4, 1), torch.nan)], 1))
    wide.zero_()
    staging.end(step, DECODE, 4, 4)

    totals = finish(folder, recorder).totals
    assert (totals.counts[0].tolist(), totals.tokens[0], totals.nonfinite[0]) == (counts(ids), 4, 0)


def test_a_large_step_is_counted_whole_and_sampled_without_its_padding(folder):
    recorder, staging = staged(folder, MODEL, max_tokens=2048)
    ids, logits = routed(2048)
    logits[1500:] = torch.nan
    step = staging.begin(1500)
    staging.write(0, ids, logits)
    staging.end(step, PREFILL, 1500, 2048)

    totals = finish(folder, recorder).totals
    assert totals.counts[0].tolist() == counts(ids[:1500])
    assert totals.nonfinite[0] == 0
    assert totals.entropy_weight[0] == pytest.approx(1500, rel=0.01)


def test_a_batch_beyond_the_buffers_stops_the_recording_and_not_the_engine(folder):
    recorder, staging = staged(folder, MODEL, max_tokens=8)
    staging.write(0, *routed(9))

    assert staging.begin(4) is None
    assert "RuntimeError" in finish(folder, recorder).reports.error


def test_compiled_layers_write_batches_of_any_size_with_one_graph(folder):
    recorder, staging = staged(folder, MODEL, max_tokens=1024)
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True)
    def layer(ids, logits):
        staging.write(0, ids, logits)

    batches = [routed(tokens, tokens) for tokens in (7, 300, 1024, 3)]
    for ids, logits in batches:
        step = staging.begin(len(ids))
        layer(ids, logits)
        staging.end(step, PREFILL, len(ids), len(ids))

    totals = finish(folder, recorder).totals
    assert len(graphs) == 1
    assert totals.counts[0].tolist() == counts(torch.cat([ids for ids, _ in batches]))
    entropy = token_entropy(torch.cat([logits for _, logits in batches]), "softmax").mean()
    assert totals.entropy[0] / totals.entropy_weight[0] == pytest.approx(float(entropy), abs=0.05)


class Kernels(TorchDispatchMode):
    """Lists the operations that are more than a view, and refuses a copy between devices that the host waits for."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten" and not operation.is_view:
            self.names.append(operation.__name__)
            devices = {leaf.device.type for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)}
            assert len(devices) == 1 or args[-1] is True or (kwargs or {}).get("non_blocking"), f"{operation} waits"
        return result


@pytest.fixture
def fake_gpu(folder, monkeypatch):
    """The hook of 48 layers with 128 experts on fake tensors, which hold no values, so that reading one raises.

    A build of torch without CUDA cannot fake that device, so the meta device takes the paths written for it.
    """

    def buffer(dtype, *shape, pinned):
        return torch.zeros(shape, dtype=dtype), np.full(shape, -1, np.int8)

    always = property(lambda self: True, lambda self, value: None)
    monkeypatch.setattr(host, "buffer", buffer)
    monkeypatch.setattr(Ring, "_queued", always, raising=False)
    monkeypatch.setattr(Recorder, "_cuda", always, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    with FakeTensorMode():
        recorder, staging = staged(folder, facts(48, 128, 8), "meta", max_tokens=4096)
        yield staging
    assert not finish(folder, recorder).reports.error


def test_the_fake_gpu_catches_syncs(fake_gpu):
    values = torch.zeros(4, device="meta")
    for sync in (values.sum().item, values.nonzero, values.cpu):
        with pytest.raises(Exception, match=r"_local_scalar_dense|nonzero|waits"), Kernels():
            sync()


@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_on_a_gpu_a_layer_outside_a_graph_costs_two_copies_and_no_step_waits(fake_gpu, tokens):
    ids = torch.zeros(tokens, 8, dtype=torch.int32, device="meta")
    logits = torch.zeros(tokens, 128, dtype=torch.bfloat16, device="meta")
    inputs = torch.zeros(tokens, dtype=torch.int32, device="meta")
    for _ in range(10):
        with Kernels() as before:
            step = fake_gpu.begin(tokens, timed=False)
        with Kernels() as layer:
            fake_gpu.write(0, ids, logits)
        with Kernels() as after:
            fake_gpu.end(step, DECODE, tokens, tokens, scheduled=tokens, inputs=inputs)
        assert layer.names == ["copy_.default"] * 2
        # For all 48 layers together: counting and the ring's copies, and on some steps entropy and excerpts too.
        assert len(before.names + after.names) <= (4 if tokens == 1 else 8) + (13 if step.sample else 0)


@pytest.mark.parametrize(("actions", "most"), [(["tau"], 3), (["tau", "bias", "cooldown"], 28)])
def test_armed_steering_reads_no_value_and_has_a_bounded_number_of_kernels(actions, most):
    def select(row, logits):
        scores, ids = logits.topk(2)
        return scores.softmax(-1), ids

    steering = Steering(MODEL, torch.device("cpu"), select, actions)
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = torch.zeros(4, 16, dtype=torch.bfloat16)
        weights, ids = select(0, logits)
        with Kernels() as layer:
            steering.reweigh(0, weights, ids, *steering.shape(0, logits))
    assert 0 < len(layer.names) <= most
