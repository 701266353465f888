"""The report as one HTML file that loads nothing. Text reaches it only through `escape`."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files

import numpy as np

from moescope import __version__
from moescope.report import heatmap, outline
from moescope.report.document import Document
from moescope.routing.measures import shares

_TILES = 5
_WIDE = ("layers", "placement", "activation")


def page(report: Document) -> str:
    style, script = (files("moescope.report").joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    state, verdict = outline.headline(report)
    tiles = [
        f"<div><dt>{name}</dt><dd>{report['mean'][key]:{spec}} <small>mean of layers</small></dd></div>"
        for key, name, spec in outline.MEASURES
        if key in report["mean"]
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>{escape(outline.title(report))}: routing report</title>
<style>{style}</style>
<header>
<p class="brand">moescope {__version__} routing report</p>
<h1>{escape(outline.title(report))}</h1>
<p>{escape(outline.facts(report))}</p>
</header>
<main>
<section class="wide verdict {state}">
<h2>{escape(verdict)}</h2>
{"".join(map(_condition, report["conditions"]))}
{"".join(f"<p class='note'>{_prose(note)}</p>" for note in report["notes"])}
</section>
<dl class="wide tiles">
{"".join(tiles[:_TILES])}
</dl>
{_heatmap(report)}
{"".join(_section(table, report) for table in outline.tables(report))}
</main>
<script>{script}</script>
</html>
"""


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _condition(held: Document) -> str:
    return (
        f"<article><h3><span class='badge {held['severity']}'>{held['severity']}</span> {escape(outline.name(held))} "
        f"<small>{escape(outline.where(held))}</small></h3>"
        f"<p>{escape(held['summary'])}</p><p class='note'>{_prose(held['advice'])}</p></article>"
    )


def _heatmap(report: Document) -> str:
    numbers = [row["layer"] for row in report["layers"]]
    counts = np.array([row["counts"] for row in report["layers"]])
    layers, experts = counts.shape
    cells = json.dumps({"layers": numbers, "counts": counts.tolist()}, separators=(",", ":"))
    rows = "".join(
        f"<span style='top:{(row + 0.5) / layers:.2%}'>{numbers[row]}</span>"
        for row in range(0, layers, -(-layers // 16))
    )
    columns = "".join(
        f"<span style='left:{(expert + 0.5) / experts:.2%}'>{expert}</span>"
        for expert in range(0, experts, -(-experts // 8))
    )
    reach = 2**heatmap.OCTAVES
    return f"""<section class="wide">
<h2>Load by layer and expert</h2>
<p class="note">A row is a layer and a column an expert. <output id="cell">Point at a cell for its count.</output></p>
<div class="map"><div class="rows">{rows}</div>
<img id="heatmap" alt="Heatmap of the load on each expert" style="height:{min(max(layers * 15, 60), 640)}px"
 src="{heatmap.heatmap(shares(counts) * experts)}" data-cells='{cells}'>
<div class="columns">{columns}</div></div>
<p class="legend"><i style="background:{heatmap.UNUSED}"></i> no route <span></span> 1/{reach} of the mean
<i class="ramp" style="background:linear-gradient(90deg,{",".join(heatmap.COLOURS)})"></i> {reach} times the mean</p>
</section>"""


def _section(table: outline.Table, report: Document) -> str:
    chart = ""
    if table.key == "cache":
        chart = _chart(range(len(report["cache_miss_curve"])), report["cache_miss_curve"], "resident experts")
    elif table.key == "overflow":
        factors, overflow = ([row[key] for row in report["overflow"]] for key in ("capacity_factor", "overflow"))
        chart = _chart(factors, overflow, "capacity factor")
    head = "".join(f"<th>{escape(heading)}</th>" for heading in table.headings)
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>\n" for row in table.rows)
    grid = f"<div class='scroll'><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    return (
        f"<section id='{table.key}' class='{'wide' * (table.key in _WIDE)}'><h2>{escape(table.title)}</h2>"
        f"<p class='note'>{_prose(table.caption)}</p>{chart}{grid if table.rows else ''}</section>\n"
    )


def _chart(xs: Sequence[float], ratios: Sequence[float], label: str) -> str:
    """A line of shares, in a plot that runs from (44, 10) to (470, 140)."""
    top = max(float(np.ceil(max(ratios) * 10)), 1) / 10
    across, up = np.interp(xs, (xs[0], xs[-1]), (44, 470)), np.interp(ratios, (0, top), (140, 10))
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, up, strict=True))
    levels = "".join(
        f"<path d='M44 {y}H470'/><text x='38' y='{y + 4}' text-anchor='end'>{top * part:.0%}</text>"
        for y, part in ((140, 0), (75, 0.5), (10, 1))
    )
    ends = ((44, "start", f"{xs[0]:g}"), (257, "middle", label), (470, "end", f"{xs[-1]:g}"))
    axis = "".join(f"<text x='{x}' y='158' text-anchor='{anchor}'>{text}</text>" for x, anchor, text in ends)
    return (
        f"<svg viewBox='0 0 480 166' role='img' aria-label='By {label}'>{levels}{axis}"
        f"<polygon points='44,140 {points} 470,140'/><polyline points='{points}'/></svg>"
    )
