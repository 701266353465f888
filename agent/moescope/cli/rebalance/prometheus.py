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
MAX_SAMPLES = 32  # Each is a point in every one of layers x experts series.
SCRAPES_A_SAMPLE = 4  # `increase` needs two, and a scrape may be missed
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_DURATION_PART = r"([0-9]{1,12})(ms|[smhdwy])"


def prometheus_load(
    url: str, over: str, labels: dict[str, str], allow_partial: bool = False
) -> tuple[tuple[int, ...], Array, list[str]]:
    """The layer numbers, the routes [S, L, E] in equal parts of the last `over`, and any notes.

    The routes are summed over the agents that have `labels`. Parts without any are left out.
    """
    if not re.fullmatch(f"(?:{_DURATION_PART})+", over):
        raise MoescopeError(f"with --prometheus, --over is a duration such as 30m or 6h, not {over!r}")
    for name in labels:
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise MoescopeError(f"{name!r} is not a label's name; give --label NAME=VALUE")
    # A JSON string is also a PromQL string.
    matchers = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    window, times = _windows(url, over, matchers)
    expression = f"sum by (model, layer, expert) (increase({METRIC}{{{matchers}}}[{window}]))"
    series, warning = _query(url, expression, **times)
    notes = [f"Prometheus may have left out part of the load: {warning}"] if warning else []
    if notes and not allow_partial:
        raise MoescopeError(f"{notes[0]}; try again, or give --allow-partial to plan on the rest")
    if not series:
        raise MoescopeError(
            printable(f"Prometheus has no {METRIC}{{{matchers}}} in the last {over}; ")
            + "it must scrape the agents' /metrics/experts at least twice in that time"
        )
    layers, counts = _counts(series)
    if len(counts) > 1:
        notes.append(f"A sample is the sum of {window} of traffic. Single steps are less even than that.")
    return layers, counts, notes


def _windows(url: str, over: str, matchers: str) -> tuple[str, dict[str, float]]:
    """How long a sample must be to hold enough scrapes, and the times of a range if there is room for several."""
    series, _ = _query(url, f'max(count_over_time({METRIC}{{expert="0",{matchers}}}[{over}]))')
    try:
        now, scrapes = map(float, series[0]["value"])  # The server's clock, which need not agree with ours.
        count = min(int(scrapes) // SCRAPES_A_SAMPLE, MAX_SAMPLES)
    except (LookupError, OverflowError, TypeError, ValueError):
        return over, {}  # The query for the routes will tell what is wrong.
    seconds = sum(int(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, over))
    if count < 2 or not (step := int(seconds / count)):
        return over, {}
    return f"{step}s", {"start": now - (count - 1) * step, "end": now, "step": step}


def _counts(series: list[Any]) -> tuple[tuple[int, ...], Array]:
    """The layer numbers, and the routes [S, L, E] at each time that has all of the series and any routes."""
    try:
        models = sorted({one["metric"].get("model", "") for one in series})
        cells = {
            (int(one["metric"]["layer"]), int(one["metric"]["expert"])): {
                float(time): float(value) for time, value in one.get("values") or [one["value"]]
            }
            for one in series
        }
        if not all(0 <= layer < MAX_LAYERS and 0 <= expert < MAX_EXPERTS for layer, expert in cells):
            raise ValueError
    except (AttributeError, LookupError, TypeError, ValueError):
        raise MoescopeError(f"{METRIC} needs numeric layer and expert labels; check the relabelling rules") from None
    if len(models) > 1:
        raise MoescopeError(f"Prometheus has several models; choose one of {models!r:.300} with --model")
    layers, experts = sorted({layer for layer, _ in cells}), max(expert for _, expert in cells) + 1
    if len(cells) < len(layers) * experts:
        raise MoescopeError(f"Prometheus has only {len(cells):,} of {len(layers) * experts:,} expert series; drop none")
    times = sorted(set.intersection(*map(set, cells.values())))
    counts = np.array([[cells[cell][time] for time in times] for cell in sorted(cells)]).T
    counts = counts.reshape(len(times), len(layers), experts)
    if not counts.any():
        raise MoescopeError("Prometheus has no routes to plan for in that time: give a longer --over")
    return tuple(layers), counts[counts.any(axis=(1, 2))]


def _query(url: str, expression: str, **times: float) -> tuple[list[Any], str]:
    """The series, and the server's warnings. Thanos, Mimir and remote reads answer 200 while a store is down."""
    base, login = split_login(url, "--prometheus")
    authorization = login or bearer(os.environ.get("MOESCOPE_PROMETHEUS_TOKEN"))
    path = f"/api/v1/{'query_range' if times else 'query'}?{urlencode({'query': expression, **times})}"
    try:
        response = fetch(base + path, authorization, TIMEOUT_SECONDS)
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
