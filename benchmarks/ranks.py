"""Data-parallel ranks in lockstep, without a model. It uses only what release 0.1.0 has too, so it feeds either agent.

`python -m benchmarks.ranks FOLDER LAYERS EXPERTS RANKS STEPS` publishes until it is stopped.
"""

import contextlib
import itertools
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moescope.exchange.folder import Folder
from moescope.exchange.writer import RankWriter
from moescope.routing.placement import Placement
from moescope.routing.steps import DECODE, Steps
from tests.support.agent import identity

MODEL = "deepseek-ai/DeepSeek-V3"
TOKENS, TOP_K = 64, 8
STEP_SECONDS = 0.02
_CYCLE = 149  # steps, after which the traffic repeats


class Load(NamedTuple):
    layers: int
    experts: int
    ranks: int = 8
    steps: int = 50  # a second in each rank; 0 is an idle engine

    def __str__(self):
        return f"{self.layers} x {self.experts:,} on {self.ranks}" + ", idle" * (not self.steps)


class Ranks:
    """They publish what the hook of release 0.1.0 does. The router is uneven, and a step waits for its busiest GPU."""

    def __init__(self, folder, load):
        self.load = load
        self.counts = np.zeros((load.layers, load.experts), np.int64)  # all that has been published
        self.started = time.monotonic()
        self.writers = [RankWriter(folder, self.identity(rank)) for rank in range(load.ranks)]
        placement = Placement.in_order(load.layers, load.experts, load.ranks)
        for writer in self.writers:
            writer.placement = placement
        random = np.random.default_rng(0)
        shares = random.dirichlet(np.full(load.experts, 8), load.layers)
        self._counts = np.array([random.multinomial(TOKENS * TOP_K, shares) for _ in range(_CYCLE)], np.uint8)
        own = np.array([placement.device_load(counts) for counts in self._counts])
        busiest = sum(np.roll(own, -rank, axis=0) for rank in range(load.ranks)).max(axis=2).sum(axis=1)
        self._seconds = STEP_SECONDS * busiest / busiest.mean() * random.normal(1, 0.0005, _CYCLE)

    def identity(self, rank):
        layers, experts, ranks, _ = self.load
        return identity(range(layers), experts, TOP_K, MODEL, rank=rank, ranks=ranks, home=rank)

    def steps(self, rank, numbers):
        each, tokens = np.ones(len(numbers), int), np.full((len(numbers), self.load.layers), TOKENS, np.int32)
        steps = Steps(self._counts[(numbers + rank) % _CYCLE], tokens, (each * DECODE).astype(np.int8), each)
        weight = tokens.astype(np.float32)
        logits = {"entropy": 3 * weight, "entropy_weight": weight, "sampled": weight / 32, "nonfinite": 0 * weight}
        inputs = {"scheduled": each * TOKENS, "distinct": each * TOKENS / 2}
        return replace(steps, seconds=self._seconds[numbers % _CYCLE], **inputs, **logits)

    def publish(self, rank, numbers):
        if len(numbers):
            steps = self.steps(rank, numbers)
            self.add(rank, steps, numbers)
            self.counts += steps.counts.sum(axis=0, dtype=np.int32)
        self.writers[rank].publish()

    def add(self, rank, steps, numbers):
        self.writers[rank].add(steps)

    def run(self, stop):
        """Real ranks publish once a second on their own clocks, so these take turns."""
        self.started, ranks = time.monotonic(), self.load.ranks
        published = [0] * ranks
        for turn in itertools.count(1):
            if stop.wait(self.started + turn / ranks - time.monotonic()):
                return
            rank, ended = turn % ranks, turn * self.load.steps // ranks
            self.publish(rank, np.arange(published[rank], ended))
            published[rank] = ended

    @contextlib.contextmanager
    def running(self):
        stop = threading.Event()
        thread = threading.Thread(target=self.run, args=[stop])
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()


if __name__ == "__main__":
    Ranks(Folder(Path(sys.argv[1])), Load(*map(int, sys.argv[2:]))).run(threading.Event())
