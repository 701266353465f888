"""Which model or pod is unwell, and whether a new checkpoint differs from the old."""

from __future__ import annotations

from grafana_foundation_sdk.builders import common, table
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue, ValueMap, ValueMappingResult

from alerts.promql import ENGINE_IN_POD, POD, by_host, with_checkpoint
from dashboards.page import Rows, page
from dashboards.panels import graph, listing, number
from dashboards.queries import named, of, of_agents, quantile, rate
from moescope.api.state import STATES, State

_SERVING = f"{of('moe_ranks')} > 0"
# A table sorts numbers, so each status has one: the higher, the worse.
LEVELS = {state: level for level, state in enumerate(reversed(STATES))}
_COLOURS = {"critical": "red", "warning": "orange"}
_EXPERTS_LINK = (
    "/d/moescope-experts?${datasource:queryparam}&${__url_time_range}&var-model=${__data.fields.Model:percentencode}"
    "&var-pod=${__data.fields.Pod}&var-instance=${__data.fields.Instance}"
)


def build() -> Dashboard:
    return page("Fleet", "Which model or pod is unwell.", {**_health(), **_checkpoints(), **_latency()}, fleet=True)


def _pods_with(severity: str) -> str:
    """The number of pods with a status of this severity. It is 0, and not absent, while they have others."""
    states = "|".join(state for state, meaning in STATES.items() if meaning.severity == severity)
    affected = of("moe_engine_status", f'status=~"{states}"')
    return f"sum(max by ({POD}, model) ({affected} or 0 * {of('moe_engine_status')}))"


def _tails(legend: str, buckets: str, by: str) -> dict[str, str]:
    return {f"{legend} P{percent}": quantile(percent / 100, buckets, by) for percent in (95, 99)}


def _health() -> Rows:
    agents = of_agents("up", 'job="moescope"')
    conditions = of("moe_condition")
    holding = f"{conditions} == 1"
    return {
        "Health": [
            number(
                "Serving",
                "Pods with a running engine.",
                "none",
                f"sum(max by ({POD}) ({of('moe_ranks')} > bool 0))",
                width=4,
            ),
            number(
                "Critical",
                "Pods whose engine has a critical condition or is stalled.",
                "none",
                _pods_with("critical"),
                alarm="red",
                width=5,
            ),
            number(
                "Warning",
                "Pods whose engine has a warning, has ended, or is paused or unseen.",
                "none",
                _pods_with("warning"),
                alarm="orange",
                width=5,
            ),
            number(
                "Hooks down",
                "Running engines with a rank that has stopped recording.",
                "none",
                f"sum(1 - {of('moe_hook_up')} and {_SERVING})",
                alarm="orange",
                width=5,
            ),
            number(
                "Agents down",
                "Agents that cannot be scraped, whatever their model.",
                "none",
                f"sum(1 - {agents})",
                alarm="orange",
                width=5,
            ),
            _pods(),
            graph(
                "Share of pods by condition",
                "Of each model's judged pods. Drift is a change of traffic and no fault.",
                "percentunit",
                {"{{model}} {{condition}}": f"avg by (model, condition) ({conditions}) > 0"},
                width=12,
            )
            .no_value("No condition holds")
            .min(0),
            listing(
                "Conditions that hold",
                "`moescope status` in the pod names the layers and experts.",
                {"model": "Model", "instance": "Pod", "condition": "Condition", "severity": "Severity"},
                {"Engines": f"count by (model, instance, condition, severity) ({named(holding)})"},
            )
            .no_value("No condition holds")
            .span(12),
        ]
    }


def _shown(state: State) -> ValueMappingResult:
    colour = "green" if state == "healthy" else _COLOURS.get(STATES[state].severity or "", "text")
    return ValueMappingResult(state.replace("_", " "), colour)


def _pods() -> table.Panel:
    labels = {
        "model": "Model",
        "namespace": "Namespace",
        "pod": "Pod",
        "instance": "Instance",
        "checkpoint": "Checkpoint",
    }

    def per_pod(operator: str, series: str) -> str:
        return f"{operator} by ({', '.join(labels)}) ({with_checkpoint(series, of('moe_model_info'))})"

    level = " or ".join(f"{level} * " + of("moe_engine_status", f'status="{state}"') for state, level in LEVELS.items())
    words = ValueMap({str(LEVELS[state]): _shown(state) for state in STATES})
    columns = {
        "Health": per_pod("max", f"({level})"),
        "Tokens/s": per_pod("sum", of("moe_tokens_per_second")),
        "Entropy": per_pod("avg", of("moe_router_entropy_nats")),
        "ELBI": per_pod("avg", of("moe_elbi")),
        "Lowest spread": per_pod("min", of("moe_spread")),
    }
    return (
        listing("Pods", "Worst first. A model's name leads to that pod's experts.", labels, columns)
        .decimals(2)
        .sort_by([common.TableSortByFieldState().display_name("Health").desc(True)])
        .override_by_name(
            "Health",
            [DynamicConfigValue("mappings", [words]), DynamicConfigValue("custom.cellOptions", {"type": "color-text"})],
        )
        .override_by_name("Model", [DynamicConfigValue("links", [{"title": "Experts", "url": _EXPERTS_LINK}])])
    )


def _checkpoints() -> Rows:
    def each(operator: str, series: str) -> dict[str, str]:
        joined = with_checkpoint(series, of("moe_model_info"))
        return {"{{model}} {{checkpoint}}": f"{operator} by (model, checkpoint) ({joined})"}

    unwell = f"max by ({ENGINE_IN_POD}) (" + of("moe_condition", 'severity!="info"') + ")"
    steps = with_checkpoint(rate(of("moe_step_duration_seconds_bucket", 'phase="decode"')), of("moe_model_info"))
    return {
        "Old checkpoint against new": [
            graph(
                "Pods by checkpoint",
                "A checkpoint is the fingerprint of the weights and their precision.",
                "none",
                each("count", f"({_SERVING})"),
            ).min(0),
            graph("Unwell pods", "Share with a warning or critical condition.", "percentunit", each("avg", unwell))
            .min(0)
            .max(1),
            graph(
                "Tokens a second",
                "Over all pods of the checkpoint.",
                "short",
                each("sum", rate(of("moe_phase_tokens_total"))),
            ).min(0),
            graph(
                "Router entropy",
                "Mean of layers and pods. Traffic hardly moves it, so a gap between checkpoints lies in the weights.",
                "suffix: nats",
                each("avg", of("moe_router_entropy_nats")),
            ),
            graph(
                "ELBI", "Mean of layers and pods. Healthy models are far below 1.", "none", each("avg", of("moe_elbi"))
            ),
            graph(
                "Decode step time",
                "Time of one forward pass, as the hook measures it.",
                "s",
                _tails("{{model}} {{checkpoint}}", steps, "model, checkpoint"),
            ).min(0),
        ]
    }


def _latency() -> Rows:
    # Two models on one plain host cannot be told apart by address, so one of them lends its checkpoint to both.
    serving = f"{of('moe_model_info')} and on ({ENGINE_IN_POD}) {_SERVING}"
    hosts = f"bottomk by (namespace, host) (1, {by_host(serving)})"

    def tails(histogram: str) -> dict[str, str]:
        selector = '_bucket{namespace=~"$namespace", pod=~"$pod"}'
        buckets = by_host(" or ".join(rate(f"{engine}:{histogram}{selector}") for engine in ("vllm", "sglang")))
        joined = f"{buckets} * on (namespace, host) group_left (checkpoint) {hosts}"
        return _tails("{{model_name}} {{checkpoint}}", joined, "model_name, checkpoint")

    note = " From the metrics of vLLM or SGLang, which Prometheus must scrape too."
    return {
        "The engine's own latency": [
            graph(title, text + note, "s", tails(histogram), width=12).min(0)
            for title, text, histogram in (
                ("Request latency", "From arrival to the last token.", "e2e_request_latency_seconds"),
                ("Time to first token", "Queueing and prefill.", "time_to_first_token_seconds"),
            )
        ]
    }
