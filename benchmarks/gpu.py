"""What the hook adds to a graphed decode step of a model with 48 layers of 128 experts and random weights.

    python -m benchmarks.gpu [--device cpu]

The model has the widths of Qwen3-30B-A3B, but is plain torch, and so slower than in an engine: hold the added
microseconds against your own step time. On a CPU, it only shows that the script works.
"""

import argparse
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


def step_seconds(step, steps, device):
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - started) / steps


def variants(decoder, staging, states):
    """Each way to run one step, by name."""
    inputs = torch.zeros(len(states), dtype=torch.int32, device=states.device)
    steps = {"bare": partial(capture(decoder, states), states)}
    for name, actions in {"watched": (), "tau armed": ("tau",), "all armed": ("tau", "bias", "cooldown")}.items():
        steering = Steering(MODEL, states.device, decoder.select, actions) if actions else None
        graph = capture(partial(decoder, staging=staging, steering=steering), states)
        steps[name] = partial(recorded_step, staging, graph, states, len(states), inputs)
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("No NVIDIA GPU was found.")
    real = device.type == "cuda"
    hidden, width, dtype, batches, rounds, steps = (
        (2048, 768, torch.bfloat16, (1, 8, 32), 15, 16) if real else (16, 8, torch.float32, (1,), 3, 2)
    )
    decoder = Decoder(MODEL, device, hidden, width, dtype)
    print("| Batch | Hook | Bare step | Added, 95% interval | Share |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        folder = Folder(Path(place))
        recorder, staging = staged(folder, MODEL, device)
        for batch in batches:
            runs = variants(decoder, staging, torch.randn(batch, hidden, device=device, dtype=dtype))
            times = [{name: step_seconds(run, steps, device) for name, run in runs.items()} for _ in range(rounds + 1)]
            bare = statistics.mean(each["bare"] for each in times[1:])  # The first round warms up.
            for name in list(runs)[1:]:
                added = [each[name] - each["bare"] for each in times[1:]]
                mean, margin = statistics.mean(added), 2 * statistics.stdev(added) / rounds**0.5
                cost = f"{mean * 1e6:,.0f} ± {margin * 1e6:,.0f} µs | {mean / bare:.2%}"
                print(f"| {batch} | {name} | {bare * 1e3:.2f} ms | {cost} |", flush=True)
        recorder.close()
        (state,) = published(folder)
        assert not state.reports.error and state.totals.sampled.all()


if __name__ == "__main__":
    main()
