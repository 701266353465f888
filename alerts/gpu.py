"""GPUs. A hardware fault is reported for its GPU, and a bottleneck once for the model that runs into it."""

from __future__ import annotations

from alerts import thresholds as limit
from alerts.promql import POD, by_host, grew
from alerts.rule import DOCTOR, SERVING, Alert, Rule, Step, active, kubectl, record, threshold

_STEP_TIME = "instance:moe_decode_step_seconds:mean5m"
_STEP_TOKENS = "instance:moe_decode_step_tokens:mean5m"
_TOKENS = f"sum by ({POD}, model) (rate(moe_phase_tokens_total[2m]))"


def rules() -> list[Rule]:
    return [*_hardware(), *_bottlenecks(), *_all_to_all()]


def _on_node(command: str) -> Step:
    return Step(f"On the node ({kubectl('get pod', '-o wide')}): {command}", f"On {{{{ .instance }}}}: {command}")


def _hardware() -> list[Rule]:
    xids = _on_node("dmesg | grep -i xid")
    return [
        Alert("MoeGpuLost", "GPU lost", "The driver cannot reach the GPU. Drain the node.", xids, "critical").per_gpu(
            "moe_gpu_up == 0", limit.PAGE_MINUTES
        ),
        Alert(
            "MoeGpuUnreadable",
            "GPU unreadable",
            "NVML hangs or fails for a GPU that it could read.",
            _on_node("nvidia-smi"),
        ).per_gpu("moe_gpu_info unless ignoring (name) moe_gpu_up", limit.WARN_MINUTES),
        active(
            f'{SERVING} and on ({POD}) moe_collector_success{{collector="gpu"}} == 0\nunless on ({POD}) moe_gpu_info',
            "gpu_metrics_missing",
        ),
        Alert(
            "MoeGpuMetricsMissing",
            "No GPU metrics",
            "None of the engine's GPUs can be read, so no GPU alert can fire.",
            DOCTOR,
        ).once_lasting("gpu_metrics_missing"),
        # Killing an engine raises application XIDs, so every scale-down would warn of those.
        Alert("MoeGpuXid", "XID error", "The driver reported an error that is not the application's.", xids).per_gpu(
            grew('moe_gpu_xid_errors_total{kind="hardware"}', limit.EVENT_MINUTES)
        ),
        Alert(
            "MoeGpuEcc",
            "Uncorrected ECC error",
            "GPU memory lost data. Restart the engine on another GPU.",
            _on_node("nvidia-smi -q -d ECC,ROW_REMAPPER"),
        ).per_gpu(grew('moe_gpu_ecc_errors_total{kind="uncorrected"}', limit.EVENT_MINUTES)),
        # Any GPU under full load runs into its power cap.
        Alert(
            "MoeGpuThrottled",
            "GPU throttled",
            "Heat or the power supply holds its clocks down, and the other GPUs wait for it.",
            _on_node("nvidia-smi -q -d PERFORMANCE,TEMPERATURE"),
        ).per_gpu(_mean('moe_gpu_throttled{reason!="power_cap"}') + f" > {limit.THROTTLED_SHARE}", limit.WARN_MINUTES),
    ]


def _bottlenecks() -> list[Rule]:
    # GH200 and GB200 reach the host's memory through C2C, where other GPUs use PCIe.
    nvlink, host = (_mean(f'moe_gpu_link_utilization_ratio{{link=~"{link}"}}') for link in ("nvlink", "pcie|c2c"))
    return [
        active(f"{SERVING} and on ({POD})\n{nvlink}\n> {threshold('nvlink_utilization')}", "nvlink_saturated"),
        Alert("MoeNvlinkSaturated", "NVLink saturated", "Traffic between GPUs is near the links' limit.").once_lasting(
            "nvlink_saturated"
        ),
        # Loading weights also fills the link under an idle GPU, but routes no tokens.
        active(
            f"{_TOKENS} > 0 and on ({POD}) (\n  {host} > {limit.PCIE_FULL}\n"
            f"  and ignoring (link) {_mean('moe_gpu_utilization_ratio')} < {limit.GPU_IDLE}\n)",
            "pcie_stall",
        ),
        Alert("MoePcieStall", "PCIe stall", "A GPU sits idle behind a full PCIe link.").once_lasting("pcie_stall"),
        # Engines fill GPU memory by design, so only the `fixed` profile exports this threshold.
        active(
            f"{SERVING} and on ({POD})\nmoe_gpu_memory_used_bytes / moe_gpu_memory_total_bytes\n"
            f"> {threshold('gpu_memory')}",
            "gpu_memory",
        ),
        Alert("MoeGpuMemoryHigh", "GPU memory high", "Little GPU memory is left.").once_lasting("gpu_memory"),
    ]


def _all_to_all() -> list[Rule]:
    """A kernel that waits for its peers spins: the GPU looks busy, but uses little memory and little power.

    Some engines spin when idle too, so steps must have slowed without growing, or stopped while requests are running.
    """
    steps = _decode("moe_step_duration_seconds_count")
    running = by_host("(vllm:num_requests_running > 0 or sglang:num_running_reqs > 0)")
    return [
        record(_STEP_TIME, f"{_decode('moe_step_duration_seconds_sum')}\n/ ({steps} > 0)"),
        record(_STEP_TOKENS, f"{_decode('moe_phase_tokens_total')}\n/ ({steps} > 0)"),
        active(
            f"(\n  {_STEP_TIME} > {limit.SLOWDOWN} * {_usual(_STEP_TIME)}\n"
            f"  and {_STEP_TOKENS} < {limit.BATCH_GROWTH} * {_usual(_STEP_TOKENS)}\n"
            f"  or {by_host(f'{_TOKENS} == 0')}\n"
            f"  and on (namespace, host) {running}\n"
            f"  unless on ({POD}, model) moe_hook_paused == 1\n)\n"
            f"and on ({POD}, model) (moe_hook_up == 1 and ignoring (device) "
            'moe_device_routes_total{device="1"})\n'
            f"and on ({POD}) (\n  {_mean('moe_gpu_utilization_ratio')} > {limit.GPU_BUSY}\n"
            f"  and {_mean('moe_gpu_memory_busy_ratio')} < {limit.MEMORY_IDLE}\n"
            f"  and {_mean('moe_gpu_power_watts')} < {limit.POWER_IDLE} * moe_gpu_power_limit_watts\n)",
            "all_to_all_stall",
        ),
        Alert(
            "MoeAllToAllStall", "Probable all-to-all stall", "GPUs spin while steps are slow or have stopped."
        ).once_lasting("all_to_all_stall"),
    ]


def _mean(series: str) -> str:
    return f"avg_over_time({series}[5m])"


def _usual(series: str) -> str:
    return f"quantile_over_time(0.5, {series}[{limit.USUAL_HOURS}h])"


def _decode(counter: str) -> str:
    return f'sum by ({POD}, model) (rate({counter}{{phase="decode"}}[5m]))'
