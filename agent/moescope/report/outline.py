"""The report's words and tables, written once for the terminal and the page. Nothing here is markup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moescope.errors import printable
from moescope.health.verdict import numbers
from moescope.report.compare import MOVED_EXPERTS
from moescope.report.document import Document

_RANKED = 10  # The tables of what moved show this many rows.
_LONG_PERPLEXITY = 1e9  # From here it is written with an exponent.

# A key of the document, its heading, and its format.
Column = tuple[str, str, str]
MEASURES: tuple[Column, ...] = (
    ("elbi", "ELBI", ".2f"),
    ("spread", "Spread", ".2f"),
    ("router_entropy", "Router entropy", ".2f"),
    ("peak_to_mean", "Peak / mean", ".1f"),
    ("unique_per_window", "Unique experts", ".0f"),
    ("overflow_modelled", "Overflow, modelled", ".1%"),
    ("overflow_dropped", "Dropped", ".1%"),
    ("device_elbi", "Device ELBI", ".2f"),
    ("cross_device", "Cross device", ".0%"),
    ("cache_miss", "Cache misses", ".1%"),
    ("drift_bits", "Drift, bits", ".4f"),
)


class Curve(NamedTuple):
    label: str  # of the x axis
    xs: Sequence[float]
    shares: Sequence[float]


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    curve: Curve | None  # The page draws it above the rows.


def title(report: Document) -> str:
    return printable(report["model"]["name"])


def shape(report: Document) -> str:
    model = report["model"]
    return f"{model['layers']} layers x {model['experts']} experts" + (
        f", top-{model['top_k']}" if "top_k" in model else ""
    )


def facts(report: Document) -> str:
    parts = (
        f"{report['kind']} {printable(report['file'])}",
        shape(report),
        f"{report['tokens']:,} tokens" if "tokens" in report else "",
        f"{report['profile']} profile",
        f"against the baseline {printable(report['comparison']['baseline'])}" if "comparison" in report else "",
    )
    return ", ".join(filter(None, parts))


def headline(report: Document) -> tuple[str, str]:
    """The state (a severity, "healthy" or "unknown") and the verdict in a few words."""
    faults = [held for held in report["conditions"] if held["severity"] != "info"]
    if faults:
        worst = faults[0]["severity"]
        return worst, f"{worst.capitalize()}: {', '.join(dict.fromkeys(map(name, faults)))}"
    return ("healthy", "No fault found") if report["judged"] else ("unknown", "Too few tokens to judge")


def perplexity(report: Document) -> str:
    """One sentence, or nothing for a file without a loss."""
    found = report.get("perplexity", {})
    if "tokens" not in found:
        return ""

    def figure(side: str) -> str:
        if side in found:
            return format(found[side], ",.2f" if found[side] < _LONG_PERPLEXITY else ".2e")
        return "not finite"

    if "loss_before" not in found:
        return f"Perplexity {figure('after')} on {found['tokens']:,} tokens."
    return f"Perplexity {figure('before')} before and {figure('after')} after, on the same {found['tokens']:,} tokens."


def name(condition: Document) -> str:
    return str(condition["condition"]).replace("_", " ")


def faulty_layers(report: Document) -> set[int]:
    return {layer for held in report["conditions"] if held["severity"] != "info" for layer in held["layers"]}


def where(condition: Document) -> str:
    if "tokens" not in condition:
        return "over the whole file"
    first, last = condition["tokens"]
    layers = numbers("layer", condition["layers"])
    return f"from about token {first:,} to {last:,}, noticed at {condition['detected']:,}, in {layers}"


def tables(report: Document) -> Iterator[Table]:
    if compared := report.get("comparison"):
        yield from _compared(compared)
    if ratios := report.get("activation_ratios"):
        columns = (
            ("routed", "Chosen experts", ".1%"),
            ("active", "With shared parts", ".1%"),
            ("flops", "By FLOPs", ".1%"),
        )
        yield _table("activation", "Activation ratio", "The share of the model that one token uses.", columns, [ratios])
    steps = f"steps of {report.get('step_tokens', 0):,} tokens"
    if overflow := report["overflow"]:
        yield _table(
            "overflow",
            "Overflow by capacity factor",
            f"Routes that an engine with a capacity limit would drop, in {steps}. vLLM and SGLang drop none.",
            (("capacity_factor", "Factor", "g"), ("overflow", "Overflow, modelled", ".1%")),
            overflow,
            Curve("capacity factor", *([row[key] for row in overflow] for key in ("capacity_factor", "overflow"))),
        )
    if curve := report.get("cache_miss_curve"):
        experts = len(curve) - 1
        by_use = np.sort([row["counts"] for row in report["layers"]])[:, ::-1].sum(axis=0)
        sizes = sorted({max(experts * eighths // 8, 1) for eighths in (1, 2, 3, 4, 6, 7)})
        yield _table(
            "cache",
            "Expert cache",
            f"Routes that would miss a cache of each layer's most used experts, in {steps}. The cache starts cold, so "
            "in a short file even a large one misses. A warm one holds the whole file's most used experts throughout.",
            (
                ("size", f"Resident of {experts}", "d"),
                ("misses", "Misses, cold", ".1%"),
                ("warm", "Misses, warm", ".1%"),
            ),
            [{"size": size, "misses": curve[size], "warm": by_use[size:].sum() / by_use.sum()} for size in sizes],
            Curve("resident experts", list(range(len(curve))), curve),
        )
    if report["placements"]:
        yield _table(
            "placement",
            "Gain from a placement",
            "Balancedness of this load (1 is even), with the experts in order and after "
            "`rebalance plan FILE --devices N`.",
            (
                ("devices", "GPUs", "d"),
                ("before", "In order", ".3f"),
                ("after", "Planned", ".3f"),
                ("saving", "Off the busiest", ".1%"),
                ("moved", "Experts moved", ".0%"),
                ("advice", "Worth it", "s"),
            ),
            [
                row | {"advice": "yes" if row["worthwhile"] else f"no: {row['objection']}"}
                for row in report["placements"]
            ],
        )
    yield _table(
        "layers",
        "Layers",
        "ELBI is 1 - std / mean of the load, and low on healthy models too. Spread is 1 if even, 0 in a collapse.",
        (("name", "Layer", "s"), *MEASURES, ("hottest_expert", "Top expert", "d")),
        [*(row | {"name": str(row["layer"])} for row in report["layers"]), report["mean"] | {"name": "mean"}],
    )


def _compared(compared: Document) -> Iterator[Table]:
    baseline = printable(compared["baseline"])
    caption = f"Against the baseline {baseline}, "
    if "drift_bits" not in compared:
        caption += "no layer has routes in both files."
    elif compared["experts"] or compared.get("rerouted"):
        caption += f"the load has drifted {compared['drift_bits']:.4f} bits in the mean of layers."
    else:
        caption += "the load has not drifted: every expert has the same share."
    if "rerouted" in compared:
        caption += " On the same {paired_tokens:,} tokens, {rerouted:.1%} of routes changed.".format_map(compared)
    moved = [row for row in compared["layers"] if any(value for key, value in row.items() if key != "layer")]
    yield _table(
        "drift",
        "Layers that moved",
        caption + _cut(len(moved), "all of them"),
        (
            ("layer", "Layer", "d"),
            ("drift_bits", "Drift, bits", ".4f"),
            ("rerouted", "Rerouted", ".1%"),
            ("elbi_change", "Change of ELBI", "+.3f"),
            ("router_entropy_change", "Change of entropy", "+.3f"),
        ),
        moved[:_RANKED],
    )
    if compared["experts"]:
        yield _table(
            "experts",
            "Experts that moved",
            f"Each one's share of its layer's routes, in the baseline {baseline} and now."
            + _cut(len(compared["experts"]), f"up to {MOVED_EXPERTS}"),
            (
                ("layer", "Layer", "d"),
                ("expert", "Expert", "d"),
                ("baseline_share", "Baseline", ".2%"),
                ("share", "Now", ".2%"),
                ("change", "Change, points", "+.2f"),
            ),
            [row | {"change": 100 * (row["share"] - row["baseline_share"])} for row in compared["experts"][:_RANKED]],
        )


def _cut(rows: int, in_json: str) -> str:
    return f" These are the {_RANKED} that moved most; `--json` has {in_json}." if rows > _RANKED else ""


def _table(
    key: str, title: str, caption: str, columns: Sequence[Column], rows: Sequence[Document], curve: Curve | None = None
) -> Table:
    known = [column for column in columns if any(column[0] in row for row in rows)]
    cells = [[format(row[field], spec) if field in row else "" for field, _, spec in known] for row in rows]
    return Table(key, title, caption, [heading for _, heading, _ in known], cells, curve)
