"""A decoder with random weights, hooked as vLLM's and SGLang's are, and replayed with no Python in its layers."""

from unittest import mock

import torch
from torch.nn.functional import linear, rms_norm, silu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moescope.exchange.rank import Identity
from moescope.hook.recording import deferral
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.staging import Staging
from moescope.routing.model import Model
from moescope.routing.steps import DECODE


def facts(layers=3, experts=16, top_k=2):
    return Model("random", tuple(range(layers)), experts, top_k)


def staged(folder, model, device="cpu", max_tokens=64, **options):
    device = torch.device(device)
    recorder = Recorder(Identity(model, "vllm", "vllm"), device, folder)
    return recorder, Staging(recorder, max_tokens, device, **options)


class Decoder:
    """Projections of attention's size, then routed experts. To save memory, layers differ only in their routers."""

    def __init__(self, model, device, hidden=32, width=16, dtype=torch.float32):
        random = torch.Generator(device).manual_seed(0)

        def weights(*shape):
            return torch.randn(shape, generator=random, device=device, dtype=dtype) * shape[-1] ** -0.5

        self.model, self.hidden = model, hidden
        self._gates = weights(len(model.layers), model.experts, hidden).unbind()
        self._attention = weights(2 * hidden, hidden), weights(hidden, 2 * hidden)
        self._experts = weights(model.experts, 2 * width, hidden), weights(model.experts, hidden, width)

    def select(self, row, logits):
        scores, ids = logits.topk(self.model.top_k)
        return scores.softmax(-1), ids

    def __call__(self, states, staging=None, steering=None):
        """[T, H] -> [T, H], and each layer's ids [T, k]."""
        chosen = []
        for row, gate in enumerate(self._gates):
            states = rms_norm(states + linear(linear(states, self._attention[0]), self._attention[1]), [self.hidden])
            logits = biased = linear(states, gate)
            if steering:
                logits, biased = steering.shape(row, logits)
            weights, ids = self.select(row, biased)
            if steering:
                weights = steering.reweigh(row, weights, ids, logits, biased)
            if staging:
                staging.write(row, ids, logits)
            states = states + self._mixed(states, weights, ids)
            chosen.append(ids)
        return states, chosen

    def _mixed(self, states, weights, ids):
        """Either way reads about as many weights as an engine's kernel does, and that decides a decode step's time."""
        first, second = self._experts
        if ids.numel() < self.model.experts:
            opening, values = (first[ids] @ states[:, None, :, None]).chunk(2, 2)
            return ((second[ids] @ (silu(opening) * values))[..., 0] * weights[..., None]).sum(1)
        gates = weights.new_zeros(len(states), self.model.experts).scatter(1, ids, weights)
        opening, values = linear(states, first.flatten(0, 1)).unflatten(1, first.shape[:2]).chunk(2, 2)
        return ((silu(opening) * values * gates[..., None]).transpose(0, 1) @ second.mT).sum(0)


class CpuGraph(TorchDispatchMode):
    """As a CUDA graph: the same kernels on the same memory, with no Python between them and no value for the host."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        outputs = kernel(*args, **kwargs or {})
        assert all(isinstance(output, torch.Tensor) for output in tree_leaves(outputs)), f"{kernel} synchronises"
        if not kernel.is_view:
            self.kernels.append((kernel, args, kwargs or {}, outputs))
        return outputs

    def replay(self):
        for kernel, args, kwargs, outputs in self.kernels:
            for memory, value in zip(tree_leaves(outputs), tree_leaves(kernel(*args, **kwargs)), strict=True):
                memory.copy_(value)


def capture(function, *examples, warm_up=True, pool=None):
    """`function` of tensors like `examples`, as a graph. As in an engine, it first runs outside one."""
    inputs = [example.clone() for example in examples]
    if inputs[0].is_cpu:
        if warm_up:
            function(*inputs)
        with mock.patch.object(deferral, "is_capturing", lambda device: True), CpuGraph() as graph:
            outputs = function(*inputs)
    else:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        if warm_up:  # cuBLAS must have run before a capture.
            with torch.cuda.stream(side):
                function(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            outputs = function(*inputs)

    def replay(*values):
        for tensor, value in zip(inputs, values, strict=True):
            tensor.copy_(value)
        graph.replay()
        return outputs

    return replay


def recorded_step(staging, replay, states, tokens, inputs=None):
    """One step over `states`, whose rows after `tokens` are padding."""
    staging._recorder.enter(tokens)
    step = staging.begin(tokens)
    outputs = replay(states)
    staging._recorder.leave()
    staging.end(step, DECODE, tokens, len(states), scheduled=tokens, inputs=inputs)
    return outputs
