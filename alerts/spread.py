"""A second page, for a fault that grows from a few pods to most. The first alert's labels stay the same as it grows."""

from __future__ import annotations

from alerts.rule import MODEL, Alert, Rule, share
from alerts.thresholds import MOST_PODS, PAGE_MINUTES, SPREAD_MINUTES

_ALERT = Alert(
    "MoeFaultSpreading",
    "Fault spreading",
    "A critical fault that began in a few pods has reached most of them. Stop the rollout and roll it back.",
    severity="critical",
)


def rules() -> list[Rule]:
    """A fault that hits most pods from the start has said so in its first page, and so raises no second one."""
    on_model, earlier = f"on ({', '.join(MODEL)})", f" offset {SPREAD_MINUTES}m"
    paged = f'ALERTS{{alertname=~"Moe.+", alertstate="firing", severity="critical"}}{earlier}'
    expr = (
        f"{_share()} > {MOST_PODS}\n"
        f"and {on_model} (\n"
        f"{_share(earlier)} <= {MOST_PODS}\n"
        f"and {on_model} {paged}\n"
        # Once raised, it holds for as long as most pods are affected.
        f'or ALERTS{{alertname="{_ALERT.name}"}}\n)'
    )
    return [_ALERT.naming_pods(expr, _affected, MODEL, PAGE_MINUTES)]


def _affected(more: str, offset: str = "") -> str:
    return f'moe_condition{{severity="critical"{more}}}{offset} == 1'


def _share(offset: str = "") -> str:
    return share(_affected("", offset), f"moe_ranks{offset} > 0")
