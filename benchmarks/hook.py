"""The hook's CPU time per layer call, beside plumb-moe's and moewatch's.

The model's routers hand out prepared tensors and its experts do nothing, so what a watcher adds is all that is left
after the bare model's time is taken off. CPU time is the whole process's, background threads included.
"""

import contextlib
import io
import statistics
import tempfile
import time
import warnings

import torch
from moewatch import MoEWatch, WatchConfig
from plumb.counter import ActivationCounter
from plumb.hook import ProfilingHooks, _flush_drain
from torch import nn

import moescope
from moescope.exchange.folder import Folder
from tests.support.models import published

LAYERS, TOP_K, ROUNDS = 24, 8, 7
BEATS = 4  # heartbeats in a round
# Batch, length, experts, steps between two heartbeats (1 s), and the share of the faster peer's time to stay under.
CASES = (
    (1, 1, 32, 48, 1 / 5),
    (64, 1, 256, 48, 1 / 8),
    (8, 512, 256, 8, 1 / 20),
    (8, 1, 64, 48, None),
    (3, 300, 128, 16, None),
)


class OlmoeTopKRouter(nn.Module):  # plumb-moe finds routers by their class's name
    def __init__(self, tokens, experts):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, 16))
        logits = torch.randn(tokens, experts)
        self.outputs = (logits, *logits.topk(TOP_K))

    def forward(self, hidden_states):
        return self.outputs


class Experts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.num_experts = experts

    def forward(self, hidden_states, top_k_index, top_k_weights):
        return hidden_states


class Block(nn.Module):
    def __init__(self, tokens, experts):
        super().__init__()
        self.gate, self.experts = OlmoeTopKRouter(tokens, experts), Experts(experts)

    def forward(self, hidden_states):
        _, weights, ids = self.gate(hidden_states)
        return self.experts(hidden_states, ids, weights)


class Stack(nn.Module):
    def __init__(self, tokens, experts):
        super().__init__()
        self.layers = nn.ModuleList(Block(tokens, experts) for _ in range(LAYERS))

    def forward(self, input_ids, attention_mask):
        for layer in self.layers:
            layer(input_ids)


@contextlib.contextmanager
def bare(model):
    yield lambda: None


@contextlib.contextmanager
def ours(model):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with moescope.attach(model, folder) as handle:
            yield handle.flush
        (state,) = published(Folder.at(folder))
        assert not state.reports.error and state.totals.sampled.all() and state.totals.inputs.all()


@contextlib.contextmanager
def plumb(model):
    hooks = ProfilingHooks(ActivationCounter())
    assert hooks.attach(model, TOP_K) == LAYERS
    yield _flush_drain
    hooks.detach()


@contextlib.contextmanager
def moewatch(model):
    routers = [f"layers.{layer}.gate" for layer in range(LAYERS)]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        MoEWatch(model, WatchConfig(sample_every=1, router_modules=routers)),
    ):
        yield lambda: None


def microseconds(watcher, model, inputs, steps, beats=BEATS):
    with watcher(model) as finish, torch.no_grad():
        for beat in range(beats + 1):
            if beat == 1:  # The first one warms up.
                started = time.process_time()
            for _ in range(steps):
                model(**inputs)
            finish()
        return (time.process_time() - started) / (beats * steps * LAYERS) * 1e6


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*sample_every")
    print("| Tokens x experts | moescope | plumb-moe | moewatch | Share of the faster peer | Target |")
    print("|---|---|---|---|---|---|")
    for batch, length, experts, steps, target in CASES:
        model = Stack(batch * length, experts)
        inputs = {
            "input_ids": torch.randint(50_000, (batch, length)),
            "attention_mask": torch.ones(batch, length).long(),
        }
        times = {watcher: [] for watcher in (bare, ours, plumb, moewatch)}
        for _ in range(ROUNDS):
            for watcher, measured in times.items():
                slow = watcher is plumb and batch * length > 8  # Too slow for a whole round.
                measured.append(microseconds(watcher, model, inputs, *((1, 1) if slow else (steps,))))
        base, own, *peers = map(statistics.median, times.values())
        cells = " | ".join(f"{cost - base:,.1f} µs" for cost in (own, *peers))
        share = (own - base) / (min(peers) - base)
        print(f"| {batch * length:,} x {experts} | {cells} | {share:.3f} | {target or ''} |", flush=True)


if __name__ == "__main__":
    main()
