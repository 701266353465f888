"""The GPU collector through the real pynvml bindings. A process loads NVML once, so each test has its own."""

import ctypes.util
import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.nvml import FIRST_INSTANCE, FakeNvml, build, uuid

GIB = 2**30
# Answers each line of wanted UUIDs with what the collector has at that moment.
PROBE = """
import json, sys
from pydantic_core import to_json
from moescope.collectors import gpu
from moescope.collectors.nvml import poller
from moescope.errors import MoescopeError
poller.MIN_PATIENCE = 1.0
wanted = sys.argv[2:]
collector = gpu.GpuCollector(lambda: frozenset(wanted), interval=float(sys.argv[1]))
collector.start()
for line in sys.stdin:
    wanted, samples, error = line.split(), {}, None
    try:
        for metric, (index, _, *labels), value in collector.collect():
            if value == value:
                samples[" ".join([metric.name.removeprefix("moe_gpu_"), index, *labels])] = value
    except MoescopeError as raised:
        error = str(raised)
    rows = json.loads(to_json(collector.snapshot(), inf_nan_mode="null"))
    samples |= {"error": error, "problem": collector.problem, "rows": rows}
    print(json.dumps(samples, allow_nan=False), flush=True)
collector.stop()
"""


class Probe:
    def __init__(self, env, wanted, interval):
        self.wanted = wanted
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROBE, str(interval), *wanted],
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def until(self, holds):
        deadline = time.monotonic() + 60
        while True:
            print(*self.wanted, file=self.process.stdin, flush=True)
            seen = json.loads(self.process.stdout.readline())
            if holds(seen):
                return seen
            assert time.monotonic() < deadline, seen
            time.sleep(0.02)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def fake(tmp_path, library):
    return FakeNvml(tmp_path, library)


@pytest.fixture
def watch():
    probes = []

    def start(env, *wanted, interval=0.05):
        probes.append(Probe(env, wanted, interval))
        return probes[-1]

    yield start
    for probe in probes:
        with probe.process:
            probe.process.kill()


def both_up(seen):
    return seen.get("up 0") == seen.get("up 1") == 1 and not seen["error"]


def test_values_are_in_base_units(fake, watch):
    fake.set(throttle=0x1 | 0x40, ecc_corrected=3)
    seen = watch(fake.env).until(both_up)
    expected = {
        "info 1 Fake GPU": 1,
        "utilization_ratio 1": 0.75,
        "memory_used_bytes 1": 60 * GIB,
        "memory_total_bytes 1": 80 * GIB,
        "power_watts 1": 350,
        "power_limit_watts 1": 700,
        "temperature_celsius 1": 61,
        "clock_hertz 1 sm": 1755e6,
        "throttled 1 thermal": 1,
        "throttled 1 power_cap": 0,
        "ecc_errors_total 1 corrected": 3,
        "ecc_errors_total 1 uncorrected": 0,
        "numa_node 0": 0,
        "numa_node 1": 1,
        "link_bytes_per_second 1 pcie rx": 6.144e9,
        "link_capacity_bytes_per_second 1 pcie": 63.016e9,
        "link_utilization_ratio 1 pcie": 6.144 / 63.016,
    }
    assert {key: seen[key] for key in expected} == pytest.approx(expected)
    row = {"index": 1, "uuid": uuid(1), "up": True, "utilisation": 0.75, "power": 350, "throttled": ["thermal"]}
    assert seen["rows"][1].items() >= row.items()


@pytest.mark.parametrize("nvlink5", [0, 1])
def test_nvlink_traffic_is_set_against_the_payload_that_the_active_links_can_carry(fake, watch, nvlink5):
    fake.set(nvlinks=12, nvlink_rate=120e9, nvlink5=nvlink5)
    seen = watch(fake.env).until(lambda seen: abs(seen.get("link_utilization_ratio 0 nvlink", 0) - 0.5) < 0.02)
    assert seen["link_capacity_bytes_per_second 0 nvlink"] == 12 * 25e9 * 0.8


def test_host_traffic_is_that_of_c2c_where_a_gpu_has_it(fake, watch):
    fake.set(gpu=1, c2c_links=10, c2c_mib=400_000)
    seen = watch(fake.env).until(both_up)
    assert seen["link_bytes_per_second 1 c2c rx"] == 400_000 * 2**20
    assert seen["rows"][1]["pcie"] == seen["link_utilization_ratio 1 c2c"] == pytest.approx(400_000 * 2**20 / 450e9)
    assert "link_utilization_ratio 0 c2c" not in seen


@pytest.mark.parametrize("cuda", [12, 14])
def test_temperature_is_read_with_whichever_call_the_driver_has(fake, watch, cuda):
    fake.set(cuda=cuda)
    assert watch(fake.env).until(both_up)["temperature_celsius 0"] == 61


def test_a_neighbours_lost_gpu_is_not_taken_for_the_engines(fake, watch):
    fake.set(gpus=4)
    fake.set(gpu=0, lost=1)
    fake.set(gpu=3, lost=1)
    probe = watch(fake.env, uuid(1), uuid(FIRST_INSTANCE + 2), uuid(3))
    seen = probe.until(lambda seen: [row["up"] for row in seen["rows"]].count(None) == 0 < len(seen["rows"]))
    expected = {uuid(1): True, uuid(FIRST_INSTANCE + 2, "MIG"): True, uuid(3): False}
    assert {row["uuid"]: row["up"] for row in seen["rows"]} == expected


def test_eight_gpus_fit_their_share_of_the_series_budget(fake, watch):
    fake.set(gpus=8)
    seen = watch(fake.env).until(lambda seen: all(f"link_utilization_ratio {n} nvlink" in seen for n in range(8)))
    assert len(seen) + 8 <= 280  # the last XID adds one each


def test_only_the_engines_gpus_are_reported_once_known_even_while_it_restarts(fake, watch):
    probe = watch(fake.env)
    probe.until(both_up)
    probe.wanted = [uuid(1)]
    probe.until(lambda seen: [row["index"] for row in seen["rows"]] == [1])
    probe.wanted = []
    later = time.monotonic() + 0.3
    assert "up 0" not in probe.until(lambda seen: time.monotonic() > later)


def test_an_engine_gpu_that_the_agent_cannot_see_is_named_and_not_called_down(fake, watch):
    seen = watch(fake.env, uuid(0), uuid(7)).until(lambda seen: "up 0" in seen and "visible" in str(seen["error"]))
    assert uuid(7) in seen["error"]
    assert [key for key in seen if key.startswith("up ")] == ["up 0"]


def test_xid_errors_are_counters_that_start_at_zero(fake, watch):
    probe = watch(fake.env)
    assert probe.until(both_up)["xid_errors_total 1 hardware"] == 0
    fake.set(gpu=1, xids=2, xid=48)
    probe.until(lambda seen: seen["xid_errors_total 1 hardware"] == 2)
    fake.set(gpu=1, xids=3, xid=13)
    seen = probe.until(lambda seen: seen["xid_errors_total 1 application"] == 1 and both_up(seen))
    assert (seen["xid_errors_total 1 hardware"], seen["xid_errors_total 0 hardware"], seen["last_xid 1"]) == (2, 0, 13)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_gpu_off_the_bus_is_down_and_the_others_go_on(fake, watch, from_the_start):
    fake.set(gpu=1, lost=from_the_start)
    probe = watch(fake.env)
    probe.until(lambda seen: seen.get("up 1") == (not from_the_start))
    fake.set(gpu=1, lost=1)
    fake.set(temperature=70)
    seen = probe.until(lambda seen: seen.get("up 1") == 0 and seen.get("temperature_celsius 0") == 70)
    assert "temperature_celsius 1" not in seen
    fake.set(gpu=1, lost=0)
    probe.until(both_up)


def test_a_hung_gpu_loses_its_gauges_shows_its_age_and_holds_up_no_other(fake, watch):
    probe = watch(fake.env)
    probe.until(both_up)
    fake.set(gpu=1, hang=1)
    seen = probe.until(lambda seen: "power_watts 1" not in seen and seen["age_seconds 0"] < 0.5)
    assert seen["age_seconds 1"] >= 1
    assert "up 1" not in seen
    assert "has not returned" in seen["error"]
    fake.set(gpu=1, hang=0)
    probe.until(both_up)


def test_collecting_and_exiting_work_while_nvml_hangs_from_the_start(fake, watch):
    fake.set(hang=1)
    probe = watch(fake.env)
    assert "has not returned" in probe.until(lambda seen: seen["error"])["error"]
    probe.process.stdin.close()
    assert probe.process.wait(30) == 0


def test_a_mig_instance_has_its_own_memory_its_boards_power_and_no_utilisation(fake, watch):
    seen = watch(fake.env, uuid(FIRST_INSTANCE + 1)).until(lambda seen: "up 1" in seen)  # as CUDA spells it
    assert (seen["memory_total_bytes 1"], seen["power_watts 1"]) == (10 * GIB, 350)
    assert "utilization_ratio 1" not in seen
    assert seen["rows"][0]["utilisation"] is None


def test_a_driver_mismatch_at_start_is_named(fake, watch):
    fake.set(error=18)
    assert "driver and library version mismatch" in watch(fake.env).until(lambda seen: seen["error"])["error"]


@pytest.mark.parametrize("code", [9, 999])
def test_nvml_that_fails_in_mid_run_recovers_without_a_restart(fake, watch, code):
    probe = watch(fake.env)
    probe.until(both_up)
    fake.set(error=code)
    seen = probe.until(lambda seen: "up 0" not in seen and "up 1" not in seen and "unusable" in str(seen["error"]))
    assert "power_watts 0" not in seen
    fake.set(error=0)
    probe.until(both_up)


@pytest.mark.skipif(ctypes.util.find_library("nvidia-ml") is not None, reason="this machine has NVML")
def test_a_missing_library_names_the_runtime_class_and_is_a_failure_only_for_an_engine_on_gpus(watch):
    probe = watch({})
    seen = probe.until(lambda seen: seen["problem"])
    assert (seen["error"], seen["rows"]) == (None, [])
    probe.wanted = [uuid(0)]
    assert "runtimeClassName" in probe.until(lambda seen: seen["error"])["error"]


@pytest.mark.gpu
def test_the_collector_agrees_with_nvidia_smi(watch):
    def close(seen):
        fields = "index,uuid,name,memory.total,memory.used,temperature.gpu,power.draw,power.limit,clocks.max.sm"
        query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
        # Memory, heat and power move between the two readings.
        return all(
            seen.get(f"info {n} {name}") == seen.get(f"up {n}") == 1
            and seen["rows"][int(n)]["uuid"] == identity
            and seen[f"memory_total_bytes {n}"] / 2**20 == pytest.approx(float(total), abs=1)
            and seen[f"memory_used_bytes {n}"] / 2**20 == pytest.approx(float(used), abs=64)
            and seen[f"temperature_celsius {n}"] == pytest.approx(float(heat), abs=3)
            and seen[f"power_watts {n}"] == pytest.approx(float(power), rel=0.15)
            and seen[f"power_limit_watts {n}"] == pytest.approx(float(limit))
            and seen[f"max_clock_hertz {n} sm"] == float(clock) * 1e6
            for n, identity, name, total, used, heat, power, limit, clock in rows
        )

    assert watch({}, interval=0.5).until(close)["rows"]
