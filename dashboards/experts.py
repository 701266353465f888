"""One model's checks, and its routing by layer and expert."""

from __future__ import annotations

from grafana_foundation_sdk.models.dashboard import Dashboard, VariableSort

from dashboards import check
from dashboards.page import Rows, page, variable
from dashboards.panels import as_numbers, bars, graph, load_map, number, over_time, rows, sorted_by, transformation
from dashboards.queries import named, of, rate

_LAYER = 'layer="$layer"'


def build() -> Dashboard:
    layer = variable("layer", of("moe_tokens_total"), everything=False).multi(False).sort(VariableSort.NUMERICAL_ASC)
    panels = {**_summary(), **check.row(), **_heatmaps(), **_trends(), **_cache()}
    return page("Experts", "One model's checks and routing.", panels, layer)


def _summary() -> Rows:
    return {
        "Model": [
            number(
                "Activation ratio",
                "Share of the model that a token uses: its routed experts, all active parameters, and by FLOPs.",
                "percentunit",
                f"avg by (kind) ({of('moe_activation_ratio')})",
                "{{kind}}",
                width=8,
            ),
            number(
                "Unique experts, all layers",
                "Experts with a route, in an average step and in the agent's window.",
                "short",
                f"avg by (per) ({of('moe_model_unique_experts')})",
                "per {{per}}",
                width=8,
            ),
            number(
                "Dead experts",
                "Silent experts that the baseline says should have routes, in the worst pod.",
                "none",
                f"max({of('moe_dead_experts')})",
                alarm="orange",
                width=4,
            ),
            number(
                "Coverage",
                "Share of the scheduled tokens that the hook saw, in the worst layer.",
                "percentunit",
                f"min({of('moe_coverage_ratio')})",
                width=4,
            ),
        ]
    }


def _times_mean(*matchers: str) -> str:
    routes = f"sum by (layer, expert) ({rate(of('moe_expert_routes_total', *matchers))})"
    return f"{routes} / on (layer) group_left () (avg by (layer) ({routes}) > 0)"


def _heatmaps() -> Rows:
    note = " 1 is an even share and 0 a silent expert. It needs the scrape of /metrics/experts."
    # sortBy takes one key, so layers are ordered before they become columns and experts afterwards.
    to_matrix = [
        as_numbers("expert", "layer"),
        sorted_by("layer"),
        transformation(
            "groupingToMatrix", rowField="expert", columnField="layer", valueField="Value", emptyValue="null"
        ),
        as_numbers("expert\\layer"),  # Before Grafana 11.6, the step above makes it text.
        sorted_by("expert\\layer"),
    ]
    return {
        "Load": [
            load_map(
                "Layer x expert",
                "Each expert's routes over its layer's mean, in the last minutes of the time range." + note,
                rows(_times_mean()),
                "Layer",
            ).transformations(to_matrix),
            # Rows come out in numeric order only if each name is a bare number.
            load_map(
                "Expert x time, layer $layer",
                "Each expert's routes over the layer's mean." + note,
                over_time(_times_mean(_LAYER), "{{expert}}"),
                "Expert",
            ).max_data_points(120),
        ]
    }


def _layers(metric: str, *extremes: str) -> dict[str, str]:
    words = {"min": "lowest layer", "max": "highest layer"}
    lines = {"mean of layers": f"avg({of(metric)})", "layer $layer": f"avg({of(metric, _LAYER)})"}
    return lines | {words[extreme]: f"{extreme}({of(metric)})" for extreme in extremes}


def _trends() -> Rows:
    overflow = of("moe_overflow_ratio")
    return {
        "Trends": [
            graph(
                "ELBI",
                "1 - std / mean of the experts' routes. Healthy models are far below 1 and can be below 0.",
                "none",
                _layers("moe_elbi", "min"),
            ),
            graph(
                "Router entropy",
                "Of a token's router scores. Traffic hardly moves the mean; scaled weights and temperature do.",
                "suffix: nats",
                _layers("moe_router_entropy_nats", "min", "max"),
            ),
            graph(
                "Spread",
                "1 is even load, and 0 is every token on the same experts.",
                "none",
                _layers("moe_spread", "min"),
            )
            .min(0)
            .max(1),
            graph(
                "Overflow",
                "Routes beyond capacity. Only `dropped` loses anything: `modelled` is for engines without a limit.",
                "percentunit",
                {
                    "{{kind}}, mean": f"avg by (kind) ({overflow})",
                    "{{kind}}, highest layer": f"max by (kind) ({overflow})",
                },
            ).min(0),
            graph(
                "Unique experts",
                "Experts of a layer with a route, as the mean of layers. A step reads the weights of this many.",
                "short",
                {
                    "per step": f"avg({of('moe_unique_experts')})",
                    "per window": f"avg({of('moe_window_unique_experts')})",
                },
            ).min(0),
            graph(
                "Hottest expert",
                "Its routes over the layer's mean. Several times the mean is normal.",
                "suffix: x mean",
                _layers("moe_peak_to_mean_ratio", "max"),
            ).min(0),
            graph(
                "Drift", "Divergence of the load from the baseline.", "suffix: bits", _layers("moe_drift", "max")
            ).min(0),
            graph(
                "Conditions",
                "Chosen pods in which each condition holds.",
                "none",
                {"{{condition}}": f"sum by (condition) ({of('moe_condition')}) > 0"},
            )
            .no_value("No condition holds")
            .min(0)
            .decimals(0),
            graph(
                "Steering",
                "The router's temperature, which is neutral at 1, and its largest selection bias, neutral at 0.",
                "none",
                {
                    "{{stat}} temperature": f"avg by (stat) ({of('moe_router_temperature')})",
                    "bias": f"max({of('moe_router_bias_bound')})",
                },
            ),
        ]
    }


def _cache() -> Rows:
    return {
        "Expert cache": [
            graph(
                "Hit ratio",
                "Share of routes whose expert was resident.",
                "percentunit",
                {"{{instance}}": named(of("moe_cache_hit_ratio"))},
            )
            .no_value("No expert cache")
            .max(1),
            graph(
                "Cache size",
                "Resident experts in each layer, and the most that the controller may ask for.",
                "none",
                {
                    "{{instance}}": named(of("moe_cache_size_experts")),
                    "{{instance}} maximum": named(of("moe_cache_max_size_experts")),
                },
            )
            .no_value("No expert cache")
            .min(0),
            bars(
                "Predicted misses by size",
                "Share of routes that would miss with this many experts resident in each layer. It needs no cache.",
                "percentunit",
                f"avg by (size) ({of('moe_cache_predicted_miss_ratio')})",
                "size",
            ),
        ]
    }
