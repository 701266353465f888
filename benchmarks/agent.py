"""The agent's CPU and memory under 8 data-parallel ranks at 50 steps a second each, and the cost of its scrapes."""

import contextlib
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily

from moescope.exchange.folder import Folder
from moescope.exchange.writer import RankWriter
from moescope.routing.placement import Placement
from tests.support.agent import eventually, identity, parse, random_steps, running_agent
from tests.support.nvml import FakeNvml

RANKS, STEPS, BEAT, TOKENS = 8, 50, 1.0, 64
WARM_SECONDS = 130  # until the window and the page's history are full
SECONDS = 60


class Ranks:
    """Writers that publish as the hook's thread does, with every signal that it has."""

    def __init__(self, folder, layers, experts):
        self.writers = []
        for rank in range(RANKS):
            who = identity(range(layers), experts, 8, "deepseek-ai/DeepSeek-V3", rank=rank, ranks=RANKS, home=rank)
            self.writers.append(RankWriter(folder, who))
            self.writers[-1].placement = Placement.in_order(layers, experts, RANKS)
        self.batches = []
        for seed in range(3):
            steps = random_steps(who.model, STEPS, TOKENS, seed)
            each = steps.tokens.astype(np.float32)
            logits = {"entropy": 4 * each, "entropy_weight": each, "sampled": each / 32, "nonfinite": 0 * each}
            self.batches.append(replace(steps, counts=steps.counts.astype(np.uint8), distinct=each[:, 0] / 2, **logits))
        self.beats, self.counts = 0, 0

    def beat(self, pause=0.0):
        """Real ranks publish on their own clocks, so these take turns, `pause` seconds apart."""
        self.beats += 1
        for rank, writer in enumerate(self.writers):
            time.sleep(pause)
            steps = self.batches[(self.beats + rank) % len(self.batches)]
            writer.add(steps)
            writer.publish()
            self.counts = self.counts + steps.counts.sum(axis=0, dtype=np.int64)


@contextlib.contextmanager
def deployment(layers, experts):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root, tempfile.TemporaryDirectory() as home:
        folder = Folder(Path(root))
        with running_agent(folder, env=FakeNvml(home, gpus=RANKS).env) as agent:
            yield agent, Ranks(folder, layers, experts)


def run(agent, ranks, seconds):
    """Percent of a core, with both endpoints scraped every 5 s."""
    own = psutil.Process(agent.process.pid)
    started, spent = time.monotonic(), sum(own.cpu_times()[:2])
    for beat in range(int(seconds / BEAT)):
        ranks.beat(0.8 * BEAT / RANKS)
        if beat % 5 == 0:
            agent.get("/metrics"), agent.get("/metrics/experts")
        time.sleep(max(0, started + (beat + 1) * BEAT - time.monotonic()))
    return 100 * (sum(own.cpu_times()[:2]) - spent) / (time.monotonic() - started)


def milliseconds(work, times=15):
    def once():
        started = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - started)

    return statistics.median(once() for _ in range(times))


class Plain:
    """The same series from a custom collector, which is the faster way to use prometheus-client."""

    def __init__(self, counts):
        self.counts = counts

    def collect(self):
        family = CounterMetricFamily("moe_expert_routes", "Routes.", labels=["model", "engine", "layer", "expert"])
        for layer, row in enumerate(self.counts.tolist()):
            for expert, routes in enumerate(row):
                family.add_metric(["deepseek-ai/DeepSeek-V3", "vllm", str(layer), str(expert)], routes)
        yield family


def measure(layers, experts):
    with deployment(layers, experts) as (agent, ranks):
        run(agent, ranks, WARM_SECONDS)
        figures = {"CPU, % of a core": run(agent, ranks, SECONDS)}
        figures["Resident memory, MiB"] = psutil.Process(agent.process.pid).memory_info().rss / 2**20
        eventually(lambda: agent.value("moe_tokens_total", layer="0") == ranks.beats * RANKS * STEPS * TOKENS)
        figures["Series of `/metrics`"] = len(parse(agent.get("/metrics").text))
        plain = {"Accept-Encoding": "identity"}
        for path in ("/metrics", "/metrics/experts", "/api/v1/status", "/api/v1/heatmap", "/api/v1/history?layer=3"):
            figures[f"`{path}`, ms"] = milliseconds(lambda path=path: agent.http.get(path, headers=plain))
        figures["`/metrics/experts` with gzip, ms"] = milliseconds(lambda: agent.get("/metrics/experts"))
        figures["Plain `generate_latest`, no HTTP, ms"] = milliseconds(lambda: generate_latest(Plain(ranks.counts)), 5)
        figures["Counts lost"] = np.abs(agent.counts() - ranks.counts).sum()
        return figures


def main():
    small, large = measure(61, 256), measure(122, 1280)
    print("| | 61 x 256 | 122 x 1,280 |\n|---|---|---|")
    for name in small:
        cells = (f"{value:,.1f}" if isinstance(value, float) else f"{value:,}" for value in (small[name], large[name]))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
