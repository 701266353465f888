"""Whether a new revision is as good as the one before it."""

from __future__ import annotations

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue, ValueMap, ValueMappingResult

from alerts.promql import POD
from alerts.rollout import BEFORE, ENTROPY_NATS, FAILING
from dashboards.page import Rows, page
from dashboards.panels import graph, listing
from dashboards.queries import named, of
from moescope.health.harm import SUSPECT_NATS

_SERVING = f"{of('moe_ranks')} > 0"
_RESULTS = {-1: ("not judged", "text"), 0: ("passes", "green"), 1: ("fails", "red")}


def build() -> Dashboard:
    revision = "{{model}} {{revision}}"
    loss = graph(
        "Loss by revision",
        f"On the check, in each revision's worst pod. {SUSPECT_NATS} nats above the revision before is a warning.",
        "suffix: nats",
        {revision + " {{role}}": _beside_before(f"max by (model, revision) ({of('moe_check_loss')})", "loss")},
        width=12,
    )
    entropy = graph(
        "Router entropy by revision",
        f"The mean of layers and pods. {ENTROPY_NATS} nats from the revision before, either way, is a warning.",
        "suffix: nats",
        {
            revision + " {{role}}": _beside_before(
                f"avg by (model, revision) ({of('moe_router_entropy_nats')})", "entropy"
            )
        },
        width=12,
    )
    pods = graph(
        "Pods by revision",
        "Those with a running engine.",
        "none",
        {revision: f"count by (model, revision) (group by ({POD}, model) ({_SERVING}))"},
        width=12,
    )
    alarms = of("moe_condition", 'severity!="info"')
    troubled = graph(
        "Pods in trouble by revision",
        "Those whose agent reports a warning or a critical condition.",
        "none",
        {revision: f"sum by (model, revision) (max by ({POD}, model) ({alarms}))"},
        width=12,
    )
    rows: Rows = {"New against old": [loss, entropy], "Progress": [pods, troubled, _results()]}
    return page("Rollout", "Whether a new revision is as good as the one before it.", rows, fleet=True)


def _beside_before(series: str, measure: str) -> str:
    """Adds the value of the revision before, which outlasts that revision's pods."""
    before = f'max by (model, revision) ({BEFORE}{{namespace=~"$namespace", model=~"$model", measure="{measure}"}})'
    return f'{series} or label_replace({before}, "role", "(before)", "", "")'


def _results() -> table.Panel:
    result = f"{of(FAILING)} or group by ({POD}, model) ({_SERVING}) * -1"
    labels = {"model": "Model", "revision": "Revision", "instance": "Pod"}
    texts = {str(value): ValueMappingResult(text, colour) for value, (text, colour) in _RESULTS.items()}
    return listing(
        "Canary analysis",
        "What the query for Argo Rollouts and Flagger makes of each pod.",
        labels,
        {"Result": f"max by ({', '.join(labels)}) ({named(f'({result})')})"},
    ).override_by_name(
        "Result",
        [
            DynamicConfigValue("mappings", [ValueMap(options=texts)]),
            DynamicConfigValue("custom.cellOptions", {"type": "color-text"}),
        ],
    )
