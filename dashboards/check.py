"""The row about checks of the model."""

from __future__ import annotations

from alerts.promql import ENGINE_IN_POD
from dashboards.page import Rows
from dashboards.panels import bars, graph, listing, number
from dashboards.queries import named, of


def row() -> Rows:
    verdicts = f"({of('moe_check_verdict')} == 1) * on ({ENGINE_IN_POD}) group_left () {of('moe_check_age_seconds')}"
    verdict_labels = {"instance": "Pod", "replica": "Replica", "verdict": "Verdict"}
    blame_labels = {"instance": "Pod", "layer": "Layer", "experts": "Experts", "ranks": "Ranks", "gpus": "GPUs"}
    return {
        "Check on a known input": [
            listing(
                "Verdict by replica",
                "Of the latest check. `unknown` found nothing, but had nothing to compare with.",
                verdict_labels,
                {"Age": f"max by ({', '.join(verdict_labels)}) ({named(verdicts)})"},
            )
            .unit("s")
            .no_value("No check")
            .span(8),
            graph(
                "Loss",
                "On the check's prose and code. About one nat above the reference is a broken model.",
                "suffix: nats",
                {
                    "{{instance}} replica {{replica}}": named(of("moe_check_loss")),
                    "{{instance}} reference": named(f"max without (replica) ({of('moe_check_reference_loss')})"),
                },
            ),
            bars(
                "Error by layer",
                "Distance of the router's logits from the reference, in the worst pod. A fault starts before the step.",
                "percentunit",
                f"max by (layer) ({of('moe_check_error')})",
                "layer",
            ).no_value("No reference"),
            listing(
                "Blamed",
                "Where the difference starts, in each pod's worst replica.",
                blame_labels,
                {"Engines": f"count by ({', '.join(blame_labels)}) ({named(of('moe_check_blamed'))})"},
            )
            .span(16)
            .height(4),
            number(
                "Oldest check",
                "Time since the latest check, in the pod where that is longest. An idle engine is not checked again.",
                "s",
                f"max({of('moe_check_age_seconds')})",
                width=4,
            ),
            number(
                "Not being checked",
                "Servers whose checks cannot run or are turned off. `moescope doctor` says why.",
                "none",
                f"sum(1 - {of('moe_check_available')})",
                alarm="orange",
                width=4,
            ),
        ]
    }
