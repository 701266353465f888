"""The placement planner beside vLLM's and SGLang's: balance, moves and CPU time, from scratch and after a change.

Each planner revises its own first plan. The peers come from the test rigs, and the traces from MOESCOPE_TEST_DATA.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moescope.formats import open_routing
from moescope_rebalance.placement import Plan, plan
from moescope_rebalance.placement.traffic import Traffic
from moescope_rebalance.placement.verdict import balance
from tests.support.planners import TRACES, changing_loads, mixed_traffic, sglang_planner, trace_halves, vllm_planner

DATA = os.environ.get("MOESCOPE_TEST_DATA")
# A topology is devices, slots and nodes.
LARGE = tuple((devices, 288, nodes) for nodes in (1, 4) for devices in (32, 72, 144))
LARGE_OTHERS = (
    (2, 256, 1),
    (8, 256, 1),
    (128, 256, 1),
    (288, 288, 1),
    (64, 320, 1),
    (256, 512, 1),
    (16, 288, 2),
    (64, 320, 8),
)
SMALL = {"Granite": ((8, 32, 1), (8, 40, 1)), "ESFT-lite": ((8, 64, 1), (8, 72, 1))}
SMALL_OTHERS = {
    "Granite": ((4, 32, 1), (16, 32, 1), (16, 48, 1), (40, 40, 1), (8, 40, 2), (16, 48, 4)),
    "ESFT-lite": ((4, 64, 1), (16, 80, 1), (24, 72, 1), (40, 80, 1), (72, 72, 1), (16, 80, 4)),
}
CHANGES = (  # one load before and one after, then topologies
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


def from_the_sum(peer):
    """The engines add up the steps that they have recorded, and so does this, outside their planners."""
    return lambda loads, *more: peer(loads if loads.ndim == 2 else loads.sum(axis=0), *more)


def timed(planner, loads, *more):
    times = []
    for _ in range(5 if loads.ndim == 2 else 1):  # Only a plan from one load is quick enough to need repeats.
        start = time.process_time()
        placement = planner(loads, *more)
        times.append(time.process_time() - start)
    return placement, 1000 * min(times)


def measure(planner, before, after, later, devices, slots, nodes):
    """Both plans are made from `after` and scored on `later`. The revised one starts from a plan for `before`."""
    topology = devices, slots, nodes, 8 if nodes > 1 else 1
    first = planner(before, *topology)
    fresh, fresh_ms = timed(planner, after, *topology)
    revised, revised_ms = timed(planner, after, *topology, first)
    return Result(balance(fresh, later), fresh_ms, Plan.of(later, first, revised), revised_ms)


def traces(model, tokens, whole_steps=False):
    """The first half of the first trace alone, then the first halves of all, and then their second halves."""
    earlier, later = trace_halves(DATA, model, tokens)
    first = Traffic(earlier.series[:1])
    return (*(part.steps() if whole_steps else part.samples() for part in (first, earlier)), later.steps())


def varying_cases():
    for model in TRACES if DATA else ():
        yield f"{model}, 256 tokens", traces(model, 256), SMALL[model]
        yield f"{model}, 256 tokens, from whole steps", traces(model, 256, whole_steps=True), SMALL[model]
        yield f"{model}, 64 tokens", traces(model, 64), SMALL[model][1:]
    yield "4 kinds, 16,384 tokens", mixed_traffic(), LARGE
    yield "8 kinds, 16,384 tokens", mixed_traffic(kinds=8), LARGE[:2]
    yield "1 kind, 16,384 tokens", mixed_traffic(kinds=1), LARGE[:3]
    for tokens in (4096, 256, 64):
        yield f"4 kinds, {tokens:,} tokens", mixed_traffic(tokens=tokens), LARGE[:2]


def worst_cases():
    for model in TRACES if DATA else ():
        for tokens in (256, 64):
            yield f"{model}, {tokens} tokens", traces(model, tokens), SMALL[model] + SMALL_OTHERS[model]
    for name, kinds in (("4 kinds", 4), ("1 kind", 1)):
        for tokens in (16_384, 64):
            yield f"{name}, {tokens:,} tokens", mixed_traffic(kinds=kinds, tokens=tokens), LARGE + LARGE_OTHERS


def steady_cases():
    before, after = changing_loads()
    yield "58 x 256, generated", (before, after, after), LARGE
    for *names, topologies in CHANGES if DATA else ():
        before, after = (open_routing(Path(DATA, "traces", f"{name}.npz")).tally().counts * 1.0 for name in names)
        yield f"{names[0]} to {names[1].rpartition('-')[2]}", (before, after, after), topologies


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def compare(title, cases, planners):
    columns = "From scratch", "Imbalance left", "CPU ms", "After a change", "Slots moved", "CPU ms"
    heading(title, "Traffic", "GPUs, slots, nodes", *columns)
    for name, traffic, topologies in cases:
        for topology in topologies:
            ours, *theirs = results = [measure(planner, *traffic, *topology) for planner in planners]
            figures = np.array([(r.fresh, r.fresh_ms, r.revised.after, r.revised.moved, r.revised_ms) for r in results])
            fresh, *rest = (
                " / ".join(format(value, form) for value in column)
                for column, form in zip(figures.T, (".3f", ".0f", ".3f", ".0%", ".0f"), strict=True)
            )
            left = f"{(1 - ours.fresh) / (1 - max(peer.fresh for peer in theirs)):.2f}" if theirs else "-"
            row(name, ", ".join(map(str, topology)), fresh, left, *rest)


def worst(planners):
    columns = "Traffic", "Topologies", "From scratch", "After a change", "Most CPU ms"
    heading("Our least lead over the better engine", *columns)
    for name, traffic, topologies in worst_cases():
        results = [[measure(planner, *traffic, *topology) for planner in planners] for topology in topologies]
        scores = np.array([[(result.fresh, result.revised.after) for result in each] for each in results])
        leads = (scores[:, 0] - scores[:, 1:].max(axis=1)).T
        least = (f"{lead.min():+.4f} at {topologies[lead.argmin()]}" for lead in leads)
        slowest = max(max(ours.fresh_ms, ours.revised_ms) for ours, *_ in results)
        row(name, str(len(topologies)), *least, f"{slowest:.0f}")


def main():
    peers = {name: peer for name, peer in (("vLLM", vllm_planner()), ("SGLang", sglang_planner())) if peer}
    planners = [moescope_planner, *map(from_the_sum, peers.values())]
    print(f"Each cell is {' / '.join(['moescope', *peers])}.")
    compare("From samples, scored step by step on later traffic", varying_cases(), planners)
    compare("From one load, scored on that load", steady_cases(), planners)
    if peers:
        worst(planners)


if __name__ == "__main__":
    main()
