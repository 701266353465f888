"""What the conditions detect, how soon, how often they warn of nothing, and what judging costs.

Real traces come from MOESCOPE_TEST_DATA. With --granite it runs live Granite under a real agent instead, which takes
several minutes on a CPU.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from moescope.exchange.folder import Folder
from moescope.health.judge import Judge
from moescope.settings.conditions import ConditionSettings
from tests.support.agent import running_agent
from tests.support.fault_trials import FAULTS, trial
from tests.support.traffic import Router, history, read_trace

SHAPES = [(8, 8, 1), (16, 8, 2), (8, 16, 4), (8, 64, 1), (6, 256, 1), (8, 128, 8), (6, 256, 8), (61, 32, 2)]
BLOCKS = (100, 256, 512)


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def families():
    """{source: lists of one model's streams, each of another kind of traffic}"""
    found = {}
    if folder := os.environ.get("MOESCOPE_TEST_DATA"):
        paths = sorted(Path(folder, "traces").glob("*.npz"))
        models = itertools.groupby(paths, lambda path: path.stem.split("-")[0])
        found["Real"] = [[read_trace(path) for path in own] for _, own in models]
    routers = [Router(*shape, seed=seed, skew=(0.1, 0.5)[seed % 2]) for seed, shape in enumerate(SHAPES, 100)]
    found["Synthetic"] = [[router.traffic(5000, kind).as_trace() for kind in range(3)] for router in routers]
    return found


def detection(sources):
    random = np.random.default_rng(0)
    for fault, (source, models) in itertools.product(FAULTS, sources.items()):
        streams = [stream for streams in models for stream in streams if len(stream) >= 4096]
        repeats = 2 * BLOCKS if source == "Real" else BLOCKS[1:2]
        trials = [trial(stream, fault, random, block) for stream in streams for block in repeats]
        seen = [outcome.seen_after for outcome in trials if outcome.seen_after]
        passed = f"{sum(outcome.passed for outcome in trials)} of {len(trials)}"
        resolved = max(outcome.resolved_after for outcome in trials)
        yield fault, source, passed, f"{np.median(seen):,.0f}", f"{max(seen):,}", f"{resolved:,}"


def false_alarms(sources):
    for source, models in sources.items():
        pairs = [first + second for streams in models for first, second in itertools.product(streams, streams)]
        warned = [sum(bool(history(pair, profile=profile)) for pair in pairs) for profile in ("adaptive", "fixed")]
        yield source, len(pairs), *warned


def cost():
    stream = Router(61, 256, 8).traffic(4096)
    for profile, size in itertools.product(("adaptive", "fixed"), (16, 256, 4096)):
        judge, blocks = Judge(stream.model, profile, ConditionSettings()), list(stream.blocks(size))
        for block in blocks * 2:
            judge.feed(block)
        timed = blocks * max(1, 256 // len(blocks))
        start = time.process_time()
        for block in timed:
            judge.feed(block)
        yield profile, size, f"{(time.process_time() - start) / len(timed) * 1e3:.2f}"


def live(dtype, layers):
    from tests.support.live_granite import LiveGranite

    with tempfile.TemporaryDirectory() as parent, running_agent(folder := Folder(Path(parent, "exchange"))) as agent:
        granite = LiveGranite(agent, folder, layers, dtype)
        last = slice(layers - 1, layers)
        with granite.handle:
            yield "4,096 tokens of prose", "a warning" if granite.tokens_until(bool) else "nothing", "", ""
            for name, condition, *change in (
                ("Router weights doubled", "entropy_shift", 2),
                ("The last router's weights zeroed", "router_collapse", 0, last),
                ("NaN logits in the last layer", "nonfinite_logits", float("nan"), last),
            ):
                with granite.scaled(*change):
                    seen = granite.tokens_until(lambda held, condition=condition: condition in held)
                resolved = granite.tokens_until(lambda held: not held)
                yield name, f"`{condition}`", *(f"{tokens:,}" if tokens else "never" for tokens in (seen, resolved))
            held = granite.ask(" the" * 3072, tokens=3072)
            status = agent.get("/api/v1/gateway").status_code
            yield "One token 3,072 times", f"{', '.join(held) or 'nothing'}; gateway {status}", "", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--granite", nargs="?", const="float32", metavar="DTYPE")
    parser.add_argument("--layers", type=int, default=24, help="of Granite; the first ones route as in the whole model")
    options = parser.parse_args()
    if options.granite:
        table(("Live Granite", "Verdict", "Seen after", "Resolved after"), live(options.granite, options.layers))
        return
    sources = families()
    table(("Fault", "Routing", "Passed", "Seen after, median", "At most", "Resolved, at most"), detection(sources))
    table(("Healthy routing", "Pairs", "With a warning, `adaptive`", "`fixed`"), false_alarms(sources))
    table(("Profile, 61 x 256", "Tokens a block", "CPU ms a block"), cost())


if __name__ == "__main__":
    main()
