from dataclasses import replace

import numpy as np

from moescope.exchange.writer import RankWriter
from moescope.routing.model import Parameters
from moescope.routing.placement import Placement
from tests.support.agent import eventually, identity, parse, random_steps, running_agent
from tests.support.nvml import FakeNvml, uuid

PATIENT = {"MOESCOPE_STALE_SECONDS": "600", "MOESCOPE_WINDOW_SECONDS": "600"}


def publish(folder, who):
    writer = RankWriter(folder, who)
    writer.add(random_steps(who.model))
    writer.publish()
    return writer


def test_the_main_scrape_stays_small_with_every_signal_on_61_layers_and_8_gpus(folder, tmp_path):
    writers = []
    for rank in range(8):
        who = identity(range(61), 256, 8, rank=rank, ranks=8, home=rank, gpus=(uuid(rank),))
        writers.append(
            writer := RankWriter(folder, replace(who, model=replace(who.model, parameters=Parameters(9, 8))))
        )
        writer.placement = Placement.in_order(61, 256, 8)
    steps = random_steps(who.model, 6, 512)
    each = steps.tokens / 1
    logits = {"entropy": each, "entropy_weight": each, "sampled": each, "nonfinite": 0 * each}
    cache = dict.fromkeys(("cache_lookups", "cache_misses", "cache_bytes", "cache_stall"), each)
    steps = replace(steps, phase=np.arange(6) % 3, **logits, **cache)

    with running_agent(folder, env=PATIENT | FakeNvml(tmp_path, gpus=9).env) as agent:

        def complete():
            for writer in writers:
                writer.add(steps)
                writer.publish()
            gpus = len(agent.series("moe_gpu_up")), len(agent.series("moe_gpu_temperature_celsius"))
            return agent.series("moe_drift") and gpus == (8, 8)  # The ninth is not the engine's.

        eventually(complete)
        assert 1000 < len(parse(agent.get("/metrics").text)) < 1500


def test_a_hanging_nvml_holds_up_no_scrape_no_probe_and_no_shutdown(folder, tmp_path):
    nvml, _writer = FakeNvml(tmp_path, gpus=1), publish(folder, identity())
    with running_agent(folder, env=PATIENT | nvml.env) as agent:
        eventually(lambda: agent.series("moe_gpu_temperature_celsius"))
        nvml.set(hang=1)
        eventually(lambda: not agent.series("moe_gpu_temperature_celsius"))
        assert agent.get("/healthz").is_success and agent.value("moe_elbi", layer="0") is not None
    assert agent.process.returncode == 0


def test_a_driver_mismatch_is_named_and_routing_metrics_work(folder, tmp_path):
    _writer = publish(folder, identity())
    with running_agent(folder, env=PATIENT | FakeNvml(tmp_path, gpus=1, error=18).env) as agent:
        eventually(lambda: agent.value("moe_collector_success", collector="gpu") == 0)
        assert "version" in agent.get("/api/v1/status").json()["gpu_problem"]
        assert agent.value("moe_elbi", layer="0") is not None
