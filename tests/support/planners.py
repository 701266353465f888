"""Loads at DeepSeek-V3's scale, and the engines' own planners, taken from their installed packages."""

import importlib
import os
import sys
import types
from pathlib import Path

import numpy as np

from moescope.formats import open_routing
from moescope.formats.samples import series
from moescope.routing.placement import Placement
from moescope_rebalance.placement.traffic import Traffic

RIGS = Path(os.environ.get("MOESCOPE_RIGS", "~/.cache/moescope")).expanduser()
TRACES = {
    "Granite": ("granite-code", "granite-english", "granite-chinese"),
    "ESFT-lite": ("esft-lite-intent", "esft-lite-law"),
}


def _log_loads(random, layers, experts):
    """With a heavy tail, and hot experts that cluster. -> [L, E]"""
    clusters = random.normal(0, 0.36, (layers, 8)).repeat(experts // 8, axis=1)
    return clusters + random.standard_t(12, (layers, experts)) * 0.55


def changing_loads(seed=0, layers=58, experts=256, kept=0.9):
    """Two loads [L, E] whose logarithms correlate by `kept`."""
    random = np.random.default_rng(seed)
    first = _log_loads(random, layers, experts)
    second = kept * first + np.sqrt(1 - kept**2) * _log_loads(random, layers, experts)
    return [np.rint(np.exp(log) / np.exp(log).mean(axis=1, keepdims=True) * 10_000) for log in (first, second)]


def mixed_traffic(seed=0, layers=58, experts=256, kinds=4, tokens=16_384, steps=64, kept=0.9):
    """Three runs of `steps` steps [S, L, E]: one before a change of traffic, and two after it.

    Each step mixes the kinds of traffic in shares of its own, and draws 8 routes a token from that mix. The logarithms
    of two kinds' loads correlate by 0.6, and those of one kind before and after the change by `kept`. With the
    defaults, the engines' planners do about as well on later steps as they do on DeepSeek-V3's published loads.
    """
    random = np.random.default_rng(seed)

    def draw_kinds():
        common = np.sqrt(0.6) * _log_loads(random, layers, experts)
        return np.array([common + np.sqrt(0.4) * _log_loads(random, layers, experts) for _ in range(kinds)])

    def run(logs):
        shares = np.exp(logs) / np.exp(logs).sum(axis=2, keepdims=True)
        mixes = random.dirichlet(np.full(kinds, 0.5), steps)
        return random.multinomial(8 * tokens, np.einsum("sk,kle->sle", mixes, shares)).astype(float)

    before = draw_kinds()
    after = kept * before + np.sqrt(1 - kept**2) * draw_kinds()
    return run(before), run(after), run(after)


def trace_halves(folder, model, step_tokens):
    """A model's real traces together, as `rebalance plan` reads and splits them."""
    traces = (open_routing(Path(folder, "traces", f"{name}.npz")) for name in TRACES[model])
    return Traffic(tuple(series(trace, step_tokens) for trace in traces)).split(2)


def _installed(engine, folder, module):
    """One module of an engine, without the minute of imports that its package would bring. None if not installed."""
    for path in RIGS.glob(f"{engine}/venv/lib/*/site-packages/{engine}/{folder}"):
        package = sys.modules.setdefault(f"_{engine}_planner", types.ModuleType(f"_{engine}_planner"))
        package.__path__ = [str(path)]
        return importlib.import_module(f"{package.__name__}.{module}")
    return None


def vllm_planner():
    if (module := _installed("vllm", "distributed/eplb/policy", "default")) is None:
        return None

    def plan(loads, devices, slots, nodes, groups, current=None):
        stats = module.EplbStats(module.torch.from_numpy(loads), slots, groups, nodes, devices)
        old = current and module.torch.from_numpy(current.slots)
        return Placement(module.DefaultEplbPolicy().rebalance_experts(stats, old).numpy(), devices)

    return plan


def sglang_planner():
    if (module := _installed("sglang", "srt/eplb/eplb_algorithms", "deepseek")) is None:
        return None

    def plan(loads, devices, slots, nodes, groups, current=None):
        weight = module.torch.from_numpy(loads)
        table, _, _ = module.rebalance_experts(weight, slots, groups, nodes, devices, groups % nodes == 0)
        return Placement(table.numpy(), devices)

    return plan
