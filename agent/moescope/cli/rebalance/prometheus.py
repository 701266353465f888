"""A whole deployment's load, from the Prometheus that scrapes its agents."""

from __future__ import annotations

import json
import os
import re
from typing import Any
from urllib.parse import urlencode

import numpy as np

from moescope.errors import MoescopeError, printable
from moescope.http import bearer, fetch, split_login
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS
from moescope.routing.steps import Array

METRIC = "moe_expert_routes_total"
TIMEOUT_SECONDS = 120  # Prometheus' own limit on a query


def prometheus_load(
    url: str, over: str, labels: dict[str, str], allow_partial: bool = False
) -> tuple[tuple[int, ...], Array, list[str]]:
    """The layer numbers, the routes [L, E] in the last `over` of the agents that have `labels`, and any notes."""
    if not re.fullmatch(r"([0-9]+(ms|[smhdwy]))+", over):
        raise MoescopeError(f"with --prometheus, --over is a duration such as 30m or 6h, not {over!r}")
    for name in labels:
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise MoescopeError(f"{name!r} is not a label's name; give --label NAME=VALUE")
    # A JSON string is also a PromQL string.
    matchers = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    series, warning = _query(url, f"sum by (model, layer, expert) (increase({METRIC}{{{matchers}}}[{over}]))")
    notes = [f"Prometheus may have left out part of the load: {warning}"] if warning else []
    if notes and not allow_partial:
        raise MoescopeError(f"{notes[0]}; try again, or give --allow-partial to plan on the rest")
    if not series:
        raise MoescopeError(
            printable(f"Prometheus has no {METRIC}{{{matchers}}} in the last {over}; ")
            + "it must scrape the agents' /metrics/experts at least twice in that time"
        )
    try:
        models = sorted({one["metric"].get("model", "") for one in series})
        cells = {(int(one["metric"]["layer"]), int(one["metric"]["expert"])): float(one["value"][1]) for one in series}
        if not all(0 <= layer < MAX_LAYERS and 0 <= expert < MAX_EXPERTS for layer, expert in cells):
            raise ValueError
    except (AttributeError, LookupError, TypeError, ValueError):
        raise MoescopeError(f"{METRIC} needs numeric layer and expert labels; check the relabelling rules") from None
    if len(models) > 1:
        raise MoescopeError(f"Prometheus has several models; choose one of {models!r:.300} with --model")
    layers, experts = sorted({layer for layer, _ in cells}), max(expert for _, expert in cells) + 1
    if len(cells) < len(layers) * experts:
        raise MoescopeError(f"Prometheus has only {len(cells):,} of {len(layers) * experts:,} expert series; drop none")
    return tuple(layers), np.array([[cells[layer, expert] for expert in range(experts)] for layer in layers]), notes


def _query(url: str, expression: str) -> tuple[list[Any], str]:
    """The series, and the server's warnings. Thanos, Mimir and remote reads answer 200 while a store is down."""
    base, login = split_login(url, "--prometheus")
    authorization = login or bearer(os.environ.get("MOESCOPE_PROMETHEUS_TOKEN"))
    try:
        response = fetch(f"{base}/api/v1/query?{urlencode({'query': expression})}", authorization, TIMEOUT_SECONDS)
    except (ConnectionError, ValueError) as error:
        raise MoescopeError(printable(f"no Prometheus answers at {base} ({error})")) from None
    if response.status >= 300:
        said = response.data[:300].decode(errors="replace").strip()
        reason = "set MOESCOPE_PROMETHEUS_TOKEN" if response.status in (401, 403) else said
        raise MoescopeError(printable(f"{base} answered {response.status}: {reason}"))
    try:
        answer = response.json()
        series = list(answer["data"]["result"])
        # Prometheus 2 also puts remarks on the query among its warnings. VictoriaMetrics has a flag instead.
        warnings = [text for text in map(str, answer.get("warnings") or ()) if not text.startswith("PromQL info")]
        warnings += ["some of its storage did not answer"] if answer.get("isPartial") else []
        return series, printable("; ".join(warnings)[:300])
    except (KeyError, TypeError, ValueError):
        raise MoescopeError(printable(f"{base} did not answer as Prometheus does; give its root URL")) from None
