"""What imbalance costs, from synthetic ranks whose steps take a known time for each route of their busiest GPUs."""

import time

import numpy as np
import pytest

from moescope.collectors.experts import expert_series
from moescope.collectors.imbalance import ImbalanceCollector
from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import Monitor
from moescope.routing.placement import Placement
from moescope.routing.steps import DECODE, PREFILL, Steps
from moescope.settings.sources import load_settings
from tests.support.agent import identity, matrix, parse

LAYERS, EXPERTS, TOP_K, ROUTE_SECONDS = 8, 64, 4, 8e-6
PLACEMENT = Placement.in_order(LAYERS, EXPERTS, 8)


def serve(folder, *, route_seconds=ROUTE_SECONDS, noise=0.03, skew=0.6, owners=1, offset=0, seed=0, steps=4000):
    """The monitor that has seen the steps, the share of their time that imbalance took, and their mean routes."""
    random = np.random.default_rng(seed)
    prefill = random.random(steps) < 0.1
    tokens = np.where(prefill, random.integers(1500, 2048, steps), random.integers(16, 256, steps))
    kinds = np.exp(skew * random.normal(size=(3, LAYERS, EXPERTS)))
    shares = np.tensordot(random.dirichlet([0.5] * 3, steps), kinds / kinds.sum(axis=2, keepdims=True), 1)
    counts = random.multinomial(tokens[:, None] * TOP_K, shares)
    load = PLACEMENT.device_load(counts)
    # Attention is not linear in the tokens, graphs pad them, and now and then a step stalls.
    rest = 0.004 + 2e-5 * (-(-tokens // 8) * 8) + 4e-4 * np.sqrt(tokens) + 1e-8 * tokens**2
    slowdown = np.exp(noise * random.normal(size=steps)) * np.where(random.random(steps) < 0.005, 3, 1)
    seconds = (rest + route_seconds * load.max(axis=2).sum(axis=1)) * slowdown
    lost = route_seconds * (load.max(axis=2) - load.mean(axis=2)).sum() / seconds.sum()

    folder.create_for_agent()
    settings = load_settings({"dir": folder.root, "window_seconds": 3600})
    monitor = Monitor(folder, lambda: settings)
    own = random.binomial(counts, 1 / owners)
    shares, phase = (own, counts - own), np.where(prefill, PREFILL, DECODE)
    ends = time.monotonic() - 1 - (seconds.sum() - seconds.cumsum())
    writers = [RankWriter(folder, identity(range(LAYERS), EXPERTS, TOP_K, rank=n, ranks=2)) for n in range(2)]
    for start in range(0, steps, 500):
        for rank, writer in enumerate(writers):
            writer.placement, part = PLACEMENT, slice(start, start + 500)
            timed = seconds if rank == 0 else np.full(steps, np.nan)
            records = Steps(shares[rank], shares[rank].sum(axis=2) // TOP_K, phase, np.ones(steps, int), timed)
            if rank < owners:
                writer.add(records[part], passes=[*enumerate(ends.tolist(), 1 + rank * offset)][part])
            writer.publish()
        monitor.tick(time.monotonic())
    figures = {sample.metric.name: sample.value for sample in ImbalanceCollector(monitor).collect()}
    experts = [
        (labels, value * 1e9)
        for name, labels, value in parse(b"".join(expert_series(monitor)).decode())
        if "step" in name
    ]
    for writer in writers:
        writer.close()
    return figures, matrix(experts) / 1e9, lost, counts.mean(axis=0)


@pytest.mark.parametrize(
    ("owners", "skew", "noise"), [(1, 0.6, 0.02), (2, 0.3, 0.01), pytest.param(2, 1.0, 0.03, marks=pytest.mark.slow)]
)
def test_the_fit_recovers_the_lost_share_and_each_experts_time_within_a_tenth(folder, owners, skew, noise):
    figures, experts, lost, routes = serve(folder, owners=owners, skew=skew, noise=noise)
    assert figures["moe_imbalance_lost_ratio"] == pytest.approx(lost, rel=0.1)
    assert figures["moe_route_seconds"] == pytest.approx(ROUTE_SECONDS, rel=0.1)
    assert experts == pytest.approx(routes * ROUTE_SECONDS, rel=0.1)


@pytest.mark.parametrize("poor", [{"route_seconds": 0, "steps": 500}, {"noise": 0.3, "steps": 500}])
def test_a_poor_fit_gives_only_its_quality(folder, poor):
    figures, experts, _, _ = serve(folder, **poor)
    assert figures.pop("moe_imbalance_fit_explained_ratio") < 0.05 < figures.pop("moe_imbalance_fit_error_ratio", 1)
    assert not figures and not experts.size


@pytest.mark.parametrize("unknown", [{"steps": 40}, {"owners": 2, "offset": 1, "steps": 500}])
def test_there_is_no_fit_of_few_steps_or_of_ranks_that_number_their_steps_differently(folder, unknown):
    assert serve(folder, **unknown)[0] == {}
