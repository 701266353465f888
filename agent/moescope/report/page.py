"""The report as one HTML file that loads nothing: the live page's viewer, with its data inlined."""

from __future__ import annotations

import base64
from dataclasses import asdict
from typing import Any

import numpy as np

from moescope import __version__
from moescope.monitor.window import SHARE_LEVELS, packed_shares
from moescope.report import outline
from moescope.report.course import Course
from moescope.report.document import Document, Report
from moescope.routing import measures
from moescope.routing.steps import Array
from moescope.server.viewer import report_page

_DIGITS, _SHARE_DIGITS = 4, 7


def page(report: Report) -> str:
    document = report.document
    layers, (state, headline) = document["layers"], outline.headline(document)
    return report_page(
        {
            "title": outline.title(document),
            "facts": f"A report of moescope {__version__} on the {outline.facts(document)}.",
            "shape": outline.shape(document),
            "state": state,
            "headline": headline,
            "perplexity": outline.perplexity(document),
            "notes": document["notes"],
            "conditions": [held | {"where": outline.where(held)} for held in document["conditions"]],
            "layers": [row["layer"] for row in layers],
            "experts": document["model"]["experts"],
            "counts": [row["counts"] for row in layers],
            "baseline": None if report.before is None else _listed(measures.shares(report.before), _SHARE_DIGITS),
            "by_layer": {name: [row.get(name) for row in layers] for name in document["mean"]},
            "course": report.course and _course(report.course, document),
            "tables": [asdict(table) for table in outline.tables(document)],
        }
    )


def _course(course: Course, document: Document) -> dict[str, Any] | None:
    used = course.ends > 0
    if used.sum() < 2:
        return None
    counts = course.counts[used]
    trends = {
        "elbi": measures.elbi(counts),
        "spread": measures.spread(counts, document["model"]["top_k"]),
        "router_entropy": measures.ratio(course.entropy[used], course.entropy_weight[used]),
    }
    return {
        "ends": course.ends[used].tolist(),
        "routes": counts.sum(axis=2).tolist(),
        "shares": base64.b64encode(packed_shares(counts).tobytes()).decode(),
        "levels": SHARE_LEVELS.tolist(),
        "trends": {name: _listed(values) for name, values in trends.items()},
        "means": {name: _listed(np.array(list(map(measures.layer_mean, values)))) for name, values in trends.items()},
    }


def _listed(values: Array, digits: int = _DIGITS) -> Any:
    """With None for what is not known."""
    return np.where(np.isfinite(values), values.round(digits).astype(object), np.array(None)).tolist()
