"""What the conditions detect, how soon, how well they date it, how often they warn of nothing, and what judging costs.

Real traces come from MOESCOPE_TEST_DATA, and from Granite itself, which takes some minutes the first time.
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
from tests.support.fault_trials import COLLAPSE_ONE, DEAD, FAULTS, HOT, NAN, changing, faults_of, trial
from tests.support.granite_traffic import KNOWN, REPETITIVE, UNSEEN, captured
from tests.support.healthy_mixes import false_warnings, real_mix, synthetic_mix
from tests.support.traffic import Router, read_trace

SHAPES = [(8, 8, 1), (16, 8, 2), (8, 16, 4), (8, 64, 1), (6, 256, 1), (8, 128, 8), (6, 256, 8), (61, 32, 2)]
UNSEEN_SHAPES = [(12, 16, 1), (32, 8, 2), (10, 60, 4), (16, 64, 8), (8, 160, 6), (4, 512, 10)]
TRIALS = 6  # for each fault and model, and thrice as many for a real model
PART_TOKENS = 125_000  # of healthy routing in memory at once; each part has a judge of its own, which starts cold


def table(header, rows):
    for row in itertools.chain((header, ["---"] * len(header)), rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def routers(unseen):
    shapes = enumerate(UNSEEN_SHAPES if unseen else SHAPES, 200 if unseen else 100)
    return [Router(*shape, seed=seed, skew=(0.1, 0.5)[seed % 2]) for seed, shape in shapes]


def real_models(unseen):
    """{name: (streams of varied text, streams of repetitive text)}"""
    granite = captured(KNOWN)
    odd = [granite.pop(kind) for kind in REPETITIVE]
    found = {"Granite": (list((captured(UNSEEN) if unseen else granite).values()), odd)}
    if not unseen and (folder := os.environ.get("MOESCOPE_TEST_DATA")):
        traces = {path.stem: read_trace(path) for path in sorted(Path(folder, "traces").glob("*.npz"))}
        odd = [traces.pop("granite-loop"), *(stream.as_trace() for stream in odd)]
        found["Granite, ids only"] = [stream for name, stream in traces.items() if "granite" in name], odd
        found["ESFT-lite, ids only"] = [stream for name, stream in traces.items() if "esft" in name], []
    return found


def detection(unseen, changes):
    random = np.random.default_rng(0)
    sources = {
        "Real": 3 * [varied for varied, _ in real_models(unseen).values()],
        "Synthetic": [[router.traffic(4096, kind) for kind in range(4)] for router in routers(unseen)],
    }
    for fault, source in itertools.product((COLLAPSE_ONE, NAN, DEAD, HOT) if changes else FAULTS, sources):
        models = [streams for streams in sources[source] if fault in faults_of(streams[0])]
        trials = []
        for streams in models * (2 * TRIALS if changes and fault in (DEAD, HOT) else TRIALS // 2):
            stream = changing(streams, random) if changes else streams[random.integers(len(streams))]
            trials.append(trial(stream, fault, random, length=4096, after=0 if changes else 2048))
        found = [outcome for outcome in trials if (outcome.found if changes else outcome.passed)]
        seen, misdated = zip(*((outcome.seen_after, outcome.misdated_by) for outcome in found), strict=True)
        resolved = [] if changes else [max(outcome.resolved_after for outcome in trials)]
        figures = np.median(seen), max(seen), np.median(misdated), max(misdated), *resolved
        yield fault, source, f"{len(found)} of {len(trials)}", *(f"{figure:,.0f}" for figure in figures)


def false_alarms(unseen, tokens):
    random = np.random.default_rng(0)
    mixes = {
        name: lambda streams=varied + odd: real_mix(streams, PART_TOKENS, random)
        for name, (varied, odd) in real_models(unseen).items()
    }
    for router in routers(unseen):
        name = "Synthetic, {} x {}, top-{}".format(*router.shape, router.top_k)
        mixes[name] = lambda router=router: synthetic_mix(router, PART_TOKENS, random)
    for name, mix in mixes.items():
        found = [verdict for _ in range(tokens // PART_TOKENS) for verdict in false_warnings(mix())]
        yield name, f"{tokens:,}", ", ".join(f"`{verdict.condition}`" for verdict in found) or "none"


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
            with granite.permuted():
                seen = granite.tokens_until(lambda held: "model_suspect" in held)
            resolved = granite.tokens_until(lambda held: not held)
            yield (
                "Experts permuted",
                "`model_suspect`",
                *(f"{tokens:,}" if tokens else "never" for tokens in (seen, resolved)),
            )
            held = granite.ask(" the" * 3072, tokens=3072)
            status = agent.get("/api/v1/gateway").status_code
            yield "One token 3,072 times", f"{', '.join(held) or 'nothing'}; gateway {status}", "", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--granite", nargs="?", const="float32", metavar="DTYPE", help="run it live, under an agent")
    parser.add_argument("--layers", type=int, default=24, help="of Granite; the first ones route as in the whole model")
    parser.add_argument("--unseen", action="store_true", help="the text and models that were kept aside while tuning")
    parser.add_argument("--healthy-tokens", type=int, default=1_000_000, help="for each model")
    parser.add_argument("--only", choices=("steady", "changing", "healthy", "cost"))
    options = parser.parse_args()
    if options.granite:
        table(("Live Granite", "Verdict", "Seen after", "Resolved after"), live(options.granite, options.layers))
        return
    timing = "Seen after, median", "At most", "Misdated by, median", "At most"
    tables = {
        "steady": (("Fault", "Routing", "Passed", *timing, "Resolved, at most"), detection(options.unseen, False)),
        "changing": (("Fault", "Routing", "Found", *timing), detection(options.unseen, True)),
        "healthy": (("Healthy routing", "Tokens", "Warnings"), false_alarms(options.unseen, options.healthy_tokens)),
        "cost": (("Profile, 61 x 256", "Tokens a block", "CPU ms a block"), cost()),
    }
    for name in [options.only] if options.only else tables:
        table(*tables[name])


if __name__ == "__main__":
    main()
