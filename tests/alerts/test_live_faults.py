import os
from dataclasses import replace

from alerts.__main__ import RULES
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, identity, random_steps, running_agent
from tests.support.busy import repeating
from tests.support.nvml import FakeNvml, uuid
from tests.support.prometheus import prometheus, scrape_job


def test_the_rules_match_what_a_real_agent_exports_for_gpu_and_hook_faults(folder, tmp_path):
    """promtool's series are written by hand, so only this shows that their labels and values are the agent's."""
    nvml = FakeNvml(tmp_path, gpus=3)
    nvml.set(gpu=1, throttle=0x40, nvlink_rate=440e9, memory_used=79 << 30)
    nvml.set(gpu=2, utilisation=5, pcie_kib=60e6)
    own = identity(gpus=tuple(map(uuid, range(3))))
    writer, steps = RankWriter(folder, own), random_steps(own.model)

    def step():
        writer.add(replace(steps, scheduled=2 * steps.scheduled))
        writer.publish()

    with (
        repeating(step, pause=0.2),
        running_agent(folder, "--profile", "fixed", env=os.environ | nvml.env) as agent,
        prometheus(tmp_path, [scrape_job("moescope", agent.url)], "1s", rule_files=[f"{RULES}/*.yaml"]) as query,
    ):
        eventually(lambda: len(query("moe_gpu_ecc_errors_total")) == len(query("moe_gpu_xid_errors_total")) == 6)
        nvml.set(gpu=0, lost=1)
        nvml.set(gpu=1, xids=1, xid=48)
        nvml.set(gpu=2, ecc_uncorrected=7)
        writer.reports.error = "RuntimeError: broken"

        def all_raised():
            alerts = {(labels["alertname"], labels["gpu"]) for labels, _ in query('ALERTS{gpu!=""}')}
            conditions = {labels["condition"] for labels, _ in query("instance:moe_condition:active")}
            assert alerts == {("MoeGpuLost", "0"), ("MoeGpuThrottled", "1"), ("MoeGpuXid", "1"), ("MoeGpuEcc", "2")}
            assert conditions >= {"nvlink_saturated", "pcie_stall", "gpu_memory", "hook_down", "coverage"}
            assert not conditions & {"agent_down", "hook_missing", "collector_failing", "all_to_all_stall"}
            return True

        eventually(all_raised)
