"""Loads at DeepSeek-V3's scale, and the engines' own planners, taken from their installed packages."""

import importlib
import os
import sys
import types
from pathlib import Path

import numpy as np

from moescope.routing.placement import Placement

RIGS = Path(os.environ.get("MOESCOPE_RIGS", "~/.cache/moescope")).expanduser()


def changing_loads(seed=0, layers=58, experts=256, kept=0.9):
    """Two loads [L, E] whose logarithms correlate by `kept`, with a heavy tail and hot experts that cluster."""
    random = np.random.default_rng(seed)

    def draw():
        clusters = random.normal(0, 0.36, (layers, 8)).repeat(experts // 8, axis=1)
        return clusters + random.standard_t(12, (layers, experts)) * 0.55

    first = draw()
    second = kept * first + np.sqrt(1 - kept**2) * draw()
    return [np.rint(np.exp(log) / np.exp(log).mean(axis=1, keepdims=True) * 10_000) for log in (first, second)]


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
