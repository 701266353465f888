"""Prometheus' text format. prometheus-client takes five times as long to write it, with an object for each series."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from moescope.collectors.metric import Histogram, Metric, Sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Series = dict[tuple[str, ...], float | Histogram]  # a metric's values, by their labels


def exposition(samples: Iterable[Sample]) -> bytes:
    """Of two samples with the same labels, the later one stands."""
    metrics: dict[Metric, _Series] = {}
    for metric, labels, value in samples:
        if isinstance(value, Histogram) or not math.isnan(value):
            metrics.setdefault(metric, {})[labels] = value
    return "".join(_text(metric, series) for metric, series in metrics.items()).encode(errors="replace")


def heading(metric: Metric) -> str:
    help = metric.help.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {metric.name} {help}\n# TYPE {metric.name} {metric.kind}\n"


def series_template(name: str, labels: tuple[str, ...]) -> str:
    """What stands before a value, with a %s for each label's escaped value."""
    pairs = ",".join(f'{label}="%s"' for label in labels)
    return f"{name}{{{pairs}}} " if pairs else f"{name} "


def escaped(label: str) -> str:
    return label.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _text(metric: Metric, series: _Series) -> str:
    if (every_label := "".join(chain.from_iterable(series))) != escaped(every_label):
        series = {tuple(map(escaped, labels)): value for labels, value in series.items()}
    start, lines = series_template(metric.name, metric.labels), [heading(metric)]
    for labels, value in series.items():
        if isinstance(value, Histogram):
            lines.extend(_histogram_lines(metric, labels, value))
        else:
            lines.append(f"{start % labels}{_number(value)}\n")
    return "".join(lines)


def _histogram_lines(metric: Metric, labels: tuple[str, ...], histogram: Histogram) -> Iterator[str]:
    bucket = series_template(f"{metric.name}_bucket", (*metric.labels, "le"))
    for bound, below in zip((*histogram.bounds, math.inf), accumulate(histogram.counts), strict=True):
        yield f"{bucket % (*labels, _number(bound))}{_number(below)}\n"
    for suffix, value in (("count", sum(histogram.counts)), ("sum", histogram.total)):
        yield f"{series_template(f'{metric.name}_{suffix}', metric.labels) % labels}{_number(value)}\n"


def _number(value: float) -> str:
    return "+Inf" if value == math.inf else repr(float(value))
