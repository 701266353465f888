"""The agent's checks of the model. It confirms each verdict with a second check, so no alert on one has a delay."""

from __future__ import annotations

from alerts.promql import ENGINE_IN_POD
from alerts.rule import DOCTOR, Alert, Rule, active, lookup, run
from alerts.thresholds import CHECK_RETRY_MINUTES, UNCHECKED_MINUTES

_CHECK = run("moescope check")

CONDITIONS = {
    "model_broken": Alert(
        "MoeModelBroken",
        "Model broken",
        "The model fails on a known input. Move traffic away and roll back the latest change.",
        _CHECK,
        "critical",
    ),
    "model_suspect": Alert(
        "MoeModelSuspect",
        "Model suspect",
        "On a known input the model looks damaged. Roll back the latest change, or accept it if it was meant.",
        _CHECK,
    ),
    "model_changed": Alert(
        "MoeModelChanged",
        "Model changed",
        "On a known input the model computes otherwise, and no worse. That alone needs no action.",
        severity="info",
    ),
}


def rules() -> list[Rule]:
    failed = f'increase(moe_checks_total{{verdict="failed"}}[{CHECK_RETRY_MINUTES}m]) > 0'
    return [
        *(_at_once(condition, alert) for condition, alert in CONDITIONS.items()),
        # No attempt fails where checks are turned off, the engine sleeps, or its setup rules them out.
        active(f"moe_check_available == 0\nand on ({ENGINE_IN_POD}) {failed}", "check_unavailable"),
        Alert(
            "MoeCheckUnavailable",
            "Checks cannot run",
            "The agent's checks keep ending in an error, so a broken model could go unnoticed.",
            DOCTOR,
        ).once_lasting("check_unavailable", minutes=UNCHECKED_MINUTES),
    ]


def _at_once(condition: str, alert: Alert) -> Rule:
    def affected(more: str) -> str:
        return f'moe_condition{{condition="{condition}"{more}}} == 1'

    rule = alert.across_pods(affected)
    rule["annotations"]["description"] += _blame(affected(", namespace=%q, model=%q"))
    return rule


def _blame(affected: str) -> str:
    """A template with one line for each of the first three pods whose check blames a layer."""
    blamed = lookup(f"moe_check_blamed and on ({ENGINE_IN_POD}) {affected}")
    return (
        "{{ range $i, $blame := " + blamed + ' | sortByLabel "instance" }}'
        "{{ if lt $i 3 }}{{ with $blame.Labels }}"
        "\nIn {{ or .pod .instance }} it starts at layer {{ .layer }}."
        "{{ with .experts }} Experts: {{ . }}.{{ end }}"
        "{{ with .ranks }} Ranks: {{ . }}.{{ end }}"
        "{{ with .gpus }} GPUs: {{ . }}.{{ end }}"
        "{{ end }}{{ end }}{{ end }}"
    )
