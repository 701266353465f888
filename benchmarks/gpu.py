"""What the hook adds to a graphed decode step of a model with 48 layers of 128 experts and random weights.

    python -m benchmarks.gpu [--device cpu] [BATCH...]

The model has the widths of Qwen3-30B-A3B, but is plain torch, and so slower than in an engine: hold the added
microseconds against your own step time. A host that runs ahead of the GPU hides the hook's Python, and one that waits
for every step does not, so both are measured. On a CPU, it only shows that the script works.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from moescope.exchange.folder import Folder
from moescope.hook.steering.router import Steering
from tests.support.graphs import Decoder, capture, facts, recorded_step, staged
from tests.support.models import published

MODEL = facts(layers=48, experts=128, top_k=8)
TARGET = 0.005  # of a bare step, for the hook without steering
STEPS = 8  # in a row, so that one of them takes a sample of entropy
SECONDS, LEAST_ROUNDS = 20.0, 4  # of measuring, for each batch
VOCABULARY = 150_000


def step_seconds(step, device, waits):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
        if waits:
            synchronize()
    synchronize()
    return (time.perf_counter() - started) / STEPS


def variants(decoder, staging, states):
    """Each way to run one step, by name."""
    # As in text, a token's frequency falls with its rank.
    tokens = itertools.cycle((VOCABULARY ** torch.rand(1024, len(states), device=states.device)).int().unbind())

    def recorded(graph):
        return lambda: recorded_step(staging, graph, states, len(states), next(tokens))

    watched = capture(partial(decoder, staging=staging), states)
    steps = {"bare": partial(capture(decoder, states), states), "paused": partial(watched, states)}
    steps["watched"] = recorded(watched)
    for name, actions in {"tau armed": ("tau",), "all armed": ("tau", "bias", "cooldown")}.items():
        steering = Steering(MODEL, states.device, decoder.select, actions)
        steps[name] = recorded(capture(partial(decoder, staging=staging, steering=steering), states))
    return steps


def measure(steps, device):
    """Rounds of {(name, whether the host waits): seconds a step}."""
    cases = list(itertools.product(steps, (False, True) if device.type == "cuda" else (True,)))
    rounds, deadline = [], time.monotonic() + (SECONDS if device.type == "cuda" else 0)
    while len(rounds) <= LEAST_ROUNDS or time.monotonic() < deadline:
        rounds.append({(name, waits): step_seconds(steps[name], device, waits) for name, waits in cases})
        cases.reverse()  # so that a drifting clock speed favours none
    return rounds[1:]  # The first one warms up.


def print_rows(batch, rounds):
    for name, waits in sorted(rounds[0], key=lambda case: case[::-1]):
        if name != "bare":
            bare = statistics.mean(each["bare", waits] for each in rounds)
            added = [each[name, waits] - each["bare", waits] for each in rounds]
            mean, margin = statistics.mean(added), 2 * statistics.stdev(added) / len(added) ** 0.5
            cost = f"{mean * 1e6:,.0f} ± {margin * 1e6:,.0f} µs | {mean / bare:.2%}"
            host, target = "waits" if waits else "runs ahead", f"{TARGET:.1%}" if name == "watched" else ""
            print(f"| {batch} | {host} | {name} | {bare * 1e3:.2f} ms | {cost} | {target} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("batches", type=int, nargs="*", default=[1, 32, 256], metavar="BATCH")
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("No NVIDIA GPU was found.")
    hidden, width, dtype = (2048, 768, torch.bfloat16) if device.type == "cuda" else (8, 2, torch.float32)
    decoder = Decoder(MODEL, device, hidden, width, dtype)
    print("| Batch | Host | Hook | Bare step | Added, 95% interval | Share | Target |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        folder = Folder(Path(place))
        recorder, staging = staged(folder, MODEL, device, max(arguments.batches))
        for batch in arguments.batches:
            states = torch.randn(batch, hidden, device=device, dtype=dtype)
            print_rows(batch, measure(variants(decoder, staging, states), device))
        recorder.close()
        (state,) = published(folder)
        assert not state.reports.error and not state.reports.unavailable and state.totals.sampled.all(), state.reports


if __name__ == "__main__":
    main()
