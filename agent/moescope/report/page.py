"""The report as one HTML file that loads nothing. The template escapes every value but the page's own script."""

from __future__ import annotations

import base64
import hashlib
import math
import re
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import numpy as np

from moescope import __version__
from moescope.report import heatmap, outline
from moescope.report.document import Document
from moescope.routing.measures import shares

_MAX_TILES, _MAX_LAYER_TICKS, _MAX_EXPERT_TICKS = 5, 16, 8


def page(report: Document) -> str:
    loader = jinja2.PackageLoader("moescope.report", "")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.globals.update(outline=outline, heatmap=heatmap, version=__version__, format=format, plot=_plot)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = files("moescope.report").joinpath("page.js").read_text("utf-8")
    layers, counts = ([row[key] for row in report["layers"]] for key in ("layer", "counts"))
    experts = report["model"]["experts"]
    return templates.get_template(
        "page.html.jinja"
    ).render(
        report=report,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        code_spans=re.compile("`([^`]+)`").split,  # Every second part was between backticks.
        tiles=[column for column in outline.MEASURES if column[0] in report["mean"]][:_MAX_TILES],
        image=heatmap.heatmap(shares(np.array(counts)) * experts),
        cells={"layers": layers, "counts": counts},
        layer_ticks=_ticks(layers, _MAX_LAYER_TICKS),
        expert_ticks=_ticks(range(experts), _MAX_EXPERT_TICKS),
    )


def _ticks(labels: Sequence[int], most: int) -> list[tuple[str, int]]:
    """Up to `most` evenly spaced labels, each with the middle of its cell as a percentage of the axis."""
    cells = len(labels)
    return [(f"{(at + 0.5) / cells:.2%}", labels[at]) for at in range(0, cells, math.ceil(cells / most))]


def _plot(curve: outline.Curve, across: tuple[int, int], up: tuple[int, int]) -> tuple[float, str]:
    """The top of the y axis, which is the next multiple of 10%, and the curve as SVG points within these pixels."""
    top = max(math.ceil(max(curve.shares) * 10), 1) / 10
    xs, ys = np.interp(curve.xs, (curve.xs[0], curve.xs[-1]), across), np.interp(curve.shares, (0, top), up)
    return top, " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
