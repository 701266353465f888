"""What routing does to the GPUs and their links."""

from __future__ import annotations

from grafana_foundation_sdk.models.dashboard import Dashboard

from alerts.promql import ENGINE
from dashboards.page import Rows, page
from dashboards.panels import graph
from dashboards.queries import beside_model, named, of, of_agents, quantile, rate

_QUANTILES = {"median": 0.5, "P95": 0.95, "P99": 0.99}
_NO_PLACEMENT = "Experts are not spread over GPUs"


def build() -> Dashboard:
    return page("GPUs", "Load, memory and links of one model's GPUs.", {**_load(), **_links(), **_state()})


def _per_gpu(series: str) -> dict[str, str]:
    return {"{{instance}} GPU {{gpu}}": named(beside_model(series))}


def _or_summed(metric: str, recorded: str) -> str:
    """An engine that spans pods has the recorded series instead."""
    return f"{of(metric)} or {recorded} and on ({ENGINE}) {of('moe_partial_view')} == 1"


def _load() -> Rows:
    routes = f"sum by (device) ({rate(of('moe_device_routes_total'))})"
    elbi = _or_summed("moe_device_elbi", "engine_layer:moe_device_elbi:rate5m")
    balancedness = _or_summed("moe_balancedness", "engine:moe_balancedness:rate5m")
    return {
        "Load": [
            graph(
                "Routes per device",
                "Share of the chosen pods' routes, by the GPU of the engine that holds their expert.",
                "percentunit",
                {"device {{device}}": f"{routes} / on () group_left () (sum({routes}) > 0)"},
            )
            .no_value(_NO_PLACEMENT)
            .min(0),
            graph(
                "Balance of devices",
                "Each is 1 for equal GPUs. Balancedness is the mean load over the busiest GPU's, summed over layers.",
                "none",
                {
                    "balancedness": f"avg({balancedness})",
                    "device ELBI, mean": f"avg({elbi})",
                    "device ELBI, lowest layer": f"min({elbi})",
                },
            )
            .no_value(_NO_PLACEMENT)
            .max(1),
            graph(
                "Cross-device routes",
                "Share that leave their token's GPU. On D devices, chance alone gives 1 - 1/D.",
                "percentunit",
                {"{{instance}}": named(of("moe_cross_device_ratio"))},
            )
            .no_value(_NO_PLACEMENT)
            .min(0)
            .max(1),
            graph(
                "Utilisation",
                "Share of time in which a kernel ran, even one that only waited for other GPUs.",
                "percentunit",
                _per_gpu(of_agents("moe_gpu_utilization_ratio")),
            )
            .min(0)
            .max(1),
            graph(
                "Memory activity",
                "Share of time in which memory was read or written. A GPU that waits is low in this and in power.",
                "percentunit",
                _per_gpu(of_agents("moe_gpu_memory_busy_ratio")),
            )
            .min(0)
            .max(1),
            graph(
                "Memory used",
                "Engines fill most of it by design.",
                "bytes",
                _per_gpu(of_agents("moe_gpu_memory_used_bytes"))
                | {"installed": f"max({beside_model(of_agents('moe_gpu_memory_total_bytes'))})"},
            ).min(0),
        ]
    }


def _links() -> Rows:
    steps = rate(of("moe_step_duration_seconds_bucket"))
    by_rank = named(rate(of("moe_rank_step_duration_seconds_bucket")))
    seconds, count = (named(rate(of(f"moe_rank_step_duration_seconds_{part}"))) for part in ("sum", "count"))
    rank = "{{instance}} rank {{rank}}"
    return {
        "Links and step time": [
            *(
                graph(
                    name,
                    "Traffic in the busier direction over the link's capacity.",
                    "percentunit",
                    _per_gpu(of_agents("moe_gpu_link_utilization_ratio", f'link=~"{links}"')),
                    width=12,
                ).min(0)
                for name, links in (("PCIe or C2C", "pcie|c2c"), ("NVLink", "nvlink"))
            ),
            graph(
                "Stalled on expert loads",
                "Share of time in which steps waited for the expert cache.",
                "percentunit",
                {"{{instance}}": named(rate(of("moe_cache_stall_seconds_total")))},
                width=12,
            )
            .no_value("No expert cache")
            .min(0),
            graph(
                "Step time",
                "Time of one forward pass.",
                "s",
                {f"{{{{phase}}}} {name}": quantile(share, steps, "phase") for name, share in _QUANTILES.items()},
                width=12,
            ).min(0),
            graph(
                "Step time by rank",
                "The mean forward pass, with its waits for other ranks.",
                "s",
                {rank: f"sum by (instance, rank) ({seconds}) / (sum by (instance, rank) ({count}) > 0)"},
            ).min(0),
            graph(
                "P99 step time by rank",
                "A rank whose tail stands apart stalls now and then.",
                "s",
                {rank: quantile(0.99, by_rank, "instance, rank")},
            ).min(0),
            graph(
                "Step in progress",
                "How long each rank has been in its current step. It keeps rising in a rank that hangs.",
                "s",
                {rank: named(of("moe_rank_step_in_progress_seconds"))},
            ).min(0),
            graph(
                "Experts loaded",
                "What cache misses copy to the GPU.",
                "Bps",
                {"{{instance}}": named(rate(of("moe_cache_loaded_bytes_total")))},
                width=12,
            )
            .no_value("No expert cache")
            .min(0),
            graph(
                "Link traffic",
                "Summed over the chosen pods' GPUs.",
                "Bps",
                {
                    "{{link}} {{direction}}": "sum by (link, direction) "
                    + beside_model(of_agents("moe_gpu_link_bytes_per_second"))
                },
                width=12,
            ).min(0),
        ]
    }


def _state() -> Rows:
    def new(counter: str) -> str:
        # In VictoriaMetrics, `increase` would show a new pod's old errors as new.
        series = of_agents(counter)
        return "sum by (kind) " + beside_model(f"({series} - min_over_time({series}[$__rate_interval]))")

    return {
        "Hardware": [
            graph("Power", "Power drawn.", "watt", _per_gpu(of_agents("moe_gpu_power_watts")), width=6).min(0),
            graph("Temperature", "Of the die.", "celsius", _per_gpu(of_agents("moe_gpu_temperature_celsius")), width=6),
            graph(
                "Throttled GPUs",
                "GPUs whose clocks are held down. `power_cap` is normal under load.",
                "none",
                {"{{reason}}": f"sum by (reason) {beside_model(of_agents('moe_gpu_throttled'))}"},
                width=6,
            )
            .min(0)
            .decimals(0),
            graph(
                "Faults",
                "GPUs that are lost, and new XID and ECC errors.",
                "none",
                {
                    "lost": f"sum(1 - {beside_model(of_agents('moe_gpu_up'))})",
                    "XID, {{kind}}": new("moe_gpu_xid_errors_total"),
                    "ECC, {{kind}}": new("moe_gpu_ecc_errors_total"),
                },
                width=6,
            )
            .min(0)
            .decimals(0),
        ]
    }
