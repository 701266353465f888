"""Several ranks of a large model, most of whose files of steps the agent leaves unread. The tests move the clock."""

import time
from dataclasses import replace

import numpy as np
import pytest

from moescope.exchange import reader
from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import Monitor
from moescope.routing.placement import Placement
from moescope.routing.steps import DECODE, Steps
from moescope.settings.agent import Settings
from tests.support.agent import identity

LAYERS, EXPERTS, TOP_K, RANKS, STEPS, TOKENS = 32, 256, 8, 4, 20, 32
ROUTE_SECONDS = 1e-5


class Serving:
    """Ranks in lockstep, whose steps take a known time for each route of their busiest GPUs."""

    def __init__(self, folder, monkeypatch, placed=True, **settings):
        self.now, self.seconds, self.files_read = time.monotonic(), 0, 0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        decode = reader.decode_batch
        monkeypatch.setattr(reader, "decode_batch", lambda *arguments: self._count(decode(*arguments)))
        folder.create_for_agent()
        current = Settings(dir=folder.root, **settings)
        self.monitor = Monitor(folder, lambda: current)
        self.who = [identity(range(LAYERS), EXPERTS, TOP_K, rank=n, ranks=RANKS, home=n) for n in range(RANKS)]
        self.writers = [RankWriter(folder, who) for who in self.who]
        self._placement = Placement.in_order(LAYERS, EXPERTS, RANKS)
        for writer in self.writers:
            writer.placement = self._placement if placed else None
        even = np.full(EXPERTS, 1 / EXPERTS)
        self._random = np.random.default_rng(0)
        self._pool = self._random.multinomial(TOKENS * TOP_K, even, (100, LAYERS)).astype(np.uint8)

    def second(self, *, read=True, collapsed=False):
        """Gives the routes of that second."""
        counts = self._pool[self._random.integers(len(self._pool), size=(RANKS, STEPS))]
        if collapsed:
            counts[:, :, 5] = TOKENS * (np.arange(EXPERTS) < TOP_K)
        seconds = 0.01 + ROUTE_SECONDS * self._placement.device_load(counts.sum(axis=0)).max(axis=2).sum(axis=1)
        passes = [(self.seconds * STEPS + step + 1, self.now + (step + 1) / STEPS) for step in range(STEPS)]
        self.now, self.seconds, each = self.now + 1, self.seconds + 1, np.ones(STEPS, int)
        for writer, own in zip(self.writers, counts, strict=True):
            steps = Steps(own, np.full((STEPS, LAYERS), TOKENS), each * DECODE, each, seconds, distinct=each * TOKENS)
            writer.add(steps, passes=passes)
            writer.publish()
        if read:
            self.monitor.tick(self.now)
        return counts.sum(axis=(0, 1), dtype=np.int64)

    @property
    def engine(self):
        return self.monitor.find()

    def _count(self, batch):
        self.files_read += 1
        return batch


@pytest.mark.parametrize("placed", [True, False])
def test_the_window_is_exact_though_most_steps_stay_unread(folder, monkeypatch, placed):
    serving = Serving(folder, monkeypatch, placed, what_if_devices=2)
    routes = sum(serving.second() for _ in range(48))
    window = serving.engine.window
    assert serving.files_read < 0.75 * 48 * RANKS
    assert (window.counts == routes).all() and (window.tokens == 48 * RANKS * STEPS * TOKENS).all()
    assert (window.device_routes == routes.reshape(LAYERS, RANKS if placed else 2, -1).sum(axis=2)).all()
    assert window.step_buckets.sum() == 48 * RANKS * STEPS
    unique = EXPERTS * (1 - (1 - 1 / EXPERTS) ** (TOKENS * TOP_K))
    assert serving.engine.measures.unique_per_step == pytest.approx(unique, rel=0.02)


def test_the_fit_of_step_times_gets_only_whole_steps(folder, monkeypatch):
    serving = Serving(folder, monkeypatch)
    for _ in range(40):
        serving.second()
    cost = serving.engine.imbalance
    assert cost.step_routes == LAYERS * RANKS * TOKENS * TOP_K
    assert cost.route_seconds == pytest.approx(ROUTE_SECONDS)


def test_a_collapse_is_found_in_the_read_that_brings_it_and_ends_the_waiting(folder, monkeypatch):
    serving = Serving(folder, monkeypatch)
    for _ in range(10):
        serving.second()
    assert serving.engine.can_wait
    serving.second(collapsed=True)
    assert [(own.condition, own.layers) for own in serving.engine.health.critical] == [("router_collapse", (5,))]
    assert not serving.engine.can_wait


def test_steps_that_grew_old_while_the_agent_stalled_stay_out_of_the_window(folder, monkeypatch):
    serving = Serving(folder, monkeypatch, window_seconds=5.5)
    routes = [serving.second(read=second < 4 or second == 15) for second in range(16)]
    assert (serving.engine.window.counts == sum(routes[-6:])).all()


def test_the_old_totals_of_a_rank_that_turns_up_stay_out_of_the_window(folder, monkeypatch):
    serving = Serving(folder, monkeypatch)
    routes = sum(serving.second() for _ in range(4))
    late = RankWriter(folder, replace(serving.who[0], rank=RANKS), steps_bytes=0)
    late.placement, one = serving.writers[0].placement, np.ones(1, int)
    late.add(Steps(np.ones((1, LAYERS, EXPERTS), int), np.full((1, LAYERS), TOKENS), one, one))
    late.publish()
    late.close()
    serving.monitor.tick(serving.now)
    routes += sum(serving.second() for _ in range(3))
    assert (serving.engine.window.counts == routes).all()
    assert (serving.engine.totals().counts == routes + 1).all()
