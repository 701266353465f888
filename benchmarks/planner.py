"""The placement planner beside vLLM's and SGLang's: balance, moves and CPU time, from scratch and after a change.

Each planner revises its own first plan. The peers come from the test rigs, and the traces from MOESCOPE_TEST_DATA.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moescope_rebalance.placement import Plan, plan
from tests.support.planners import changing_loads, sglang_planner, vllm_planner

TRACES = (  # traffic before and after, then devices, slots and nodes
    ("granite-code", "granite-english", ((4, 32, 1), (8, 40, 1), (16, 48, 1), (8, 40, 2))),
    ("granite-english", "granite-chinese", ((8, 32, 1), (8, 40, 1))),
    ("esft-lite-intent", "esft-lite-law", ((8, 64, 1), (8, 72, 1), (24, 72, 1), (40, 80, 1), (16, 80, 4))),
)


@dataclass
class Result:
    fresh: float
    fresh_ms: float
    revised: Plan
    revised_ms: float


def moescope_planner(loads, devices, slots, nodes, groups, current=None):
    return plan(loads, devices, slots, nodes=nodes, groups=groups, current=current).placement


def timed(planner, *arguments):
    times = []
    for _ in range(5):
        start = time.process_time()
        placement = planner(*arguments)
        times.append(time.process_time() - start)
    return placement, 1000 * min(times)


def measure(planner, before, after, devices, slots, nodes):
    topology = devices, slots, nodes, 8 if nodes > 1 else 1
    first, fresh_ms = timed(planner, before, *topology)
    second, revised_ms = timed(planner, after, *topology, first)
    return Result(Plan.of(before, first, first).after, fresh_ms, Plan.of(after, first, second), revised_ms)


def trace_load(path):
    with np.load(path) as trace:
        layers, experts = trace["ids"].swapaxes(0, 1).astype(np.int64), int(trace["num_experts"])
    return np.array([np.bincount(ids[ids >= 0], minlength=experts) for ids in layers], float)


def cases():
    for nodes in (1, 4):
        for devices in (32, 72, 144):
            yield "58 x 256, generated", *changing_loads(), devices, 288, nodes
    if folder := os.environ.get("MOESCOPE_TEST_DATA"):
        for before, after, topologies in TRACES:
            loads = [trace_load(Path(folder, "traces", f"{name}.npz")) for name in (before, after)]
            for topology in topologies:
                yield f"{before} to {after.rpartition('-')[2]}", *loads, *topology


def main():
    planners = {"moescope": moescope_planner, "vLLM": vllm_planner(), "SGLang": sglang_planner()}
    planners = {name: planner for name, planner in planners.items() if planner}
    print(f"Each cell is {' / '.join(planners)}.\n")
    print("| Load | GPUs, slots, nodes | From scratch | CPU ms | Stale | Revised | Slots moved | CPU ms |")
    print("|---" * 8 + "|")
    for name, before, after, *topology in cases():
        results = [measure(planner, before, after, *topology) for planner in planners.values()]
        cells = [
            (
                f"{result.fresh:.4f}",
                f"{result.fresh_ms:.0f}",
                f"{result.revised.before:.2f}",
                f"{result.revised.after:.4f}",
                f"{result.revised.moved:.1%}",
                f"{result.revised_ms:.0f}",
            )
            for result in results
        ]
        columns = " | ".join(" / ".join(column) for column in zip(*cells, strict=True))
        print(f"| {name} | {', '.join(map(str, topology))} | {columns} |")


if __name__ == "__main__":
    main()
