"""An engine's own expert cache, such as SGLang's paged experts: the agent measures it, and names a size."""

import time
from dataclasses import replace

import numpy as np
import pytest

from moescope.collectors.cache import CacheCollector
from moescope.control.advice import advice
from moescope.exchange.reports import CacheStatus
from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import Monitor
from moescope.settings.sources import load_settings
from tests.support.agent import identity, random_steps


def test_the_prediction_follows_the_measured_misses_and_the_advice_names_the_flag(folder):
    folder.create_for_agent()
    settings, writer = load_settings({"dir": folder.root}), RankWriter(folder, identity(experts=64))
    writer.reports.cache = CacheStatus(32, 64, 1 << 28, 0, "--resident")
    # An even router misses half of its routes under moescope's policy. This cache misses an eighth.
    steps, each = random_steps(writer.identity.model, 200, 16), np.ones((200, 2))
    writer.add(replace(steps, cache_lookups=32 * each, cache_misses=4 * each, cache_bytes=each, cache_stall=0 * each))
    writer.publish()
    (monitor := Monitor(folder, lambda: settings)).tick(time.monotonic())
    values = {(sample.metric.name, *sample.labels[2:]): sample.value for sample in CacheCollector(monitor).collect()}
    writer.close()

    assert (values["moe_cache_hit_ratio",], values["moe_cache_size_experts",]) == (7 / 8, 32)
    assert values["moe_cache_predicted_miss_ratio", "32"] == pytest.approx(1 / 8)
    assert ("moe_cache_stall_seconds_total",) not in values
    needed, target = values["moe_cache_needed_size_experts",], 0.05 * (1 - settings.conditions.hysteresis)
    assert needed == pytest.approx(64 * (1 - 4 * target), abs=1.5)
    text, command = advice("cache_size", monitor.find(), settings)
    assert f"`--resident {needed}`" in text and f"{(needed - 32) / 4:.2f} GiB" in text and not command
