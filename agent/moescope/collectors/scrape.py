"""Runs the collectors for /metrics, so that one that fails takes no other with it."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

from moescope.collectors.metric import Collector, Histogram, Metric, Sample

SUCCESS = Metric("moe_collector_success", "gauge", "1 if the collector worked in this scrape.", ("collector",))
DURATION = Metric("moe_collector_duration_seconds", "gauge", "Time that the collector took.", ("collector",))

log = logging.getLogger("moescope")


class Scrape:
    def __init__(self, collectors: Sequence[Collector]) -> None:
        self._collectors = collectors
        self._failures: dict[str, str] = {}

    def samples(self) -> list[Sample]:
        samples: list[Sample] = []
        for collector in self._collectors:
            started = time.perf_counter()
            try:
                for sample in collector.collect():
                    samples.append(sample)
                self._failures.pop(collector.name, None)
            except Exception as error:
                if self._failures.get(collector.name) != str(error):
                    log.warning("the %s collector failed: %s", collector.name, error)
                self._failures[collector.name] = str(error)
            samples.append(SUCCESS(collector.name not in self._failures, collector.name))
            samples.append(DURATION(time.perf_counter() - started, collector.name))
        return samples


def exposition(samples: Sequence[Sample]) -> bytes:
    """Prometheus' text format. Of two samples with the same labels, the later one stands."""
    return generate_latest(_Families(samples))


class _Families:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._values: dict[Metric, dict[tuple[str, ...], float | Histogram]] = {}
        for metric, labels, value in samples:
            if isinstance(value, Histogram) or not math.isnan(value):
                self._values.setdefault(metric, {})[labels] = value

    def collect(self) -> Iterator[Family]:
        for metric, values in self._values.items():
            name = metric.name
            family = Family(name.removesuffix("_total") if metric.kind == "counter" else name, metric.help, metric.kind)
            for label_values, value in values.items():
                labels = dict(zip(metric.labels, label_values, strict=True))
                if isinstance(value, Histogram):
                    for bound, below in zip((*value.bounds, math.inf), accumulate(value.counts), strict=True):
                        family.add_sample(f"{name}_bucket", labels | {"le": floatToGoString(bound)}, below)
                    family.add_sample(f"{name}_count", labels, sum(value.counts))
                    family.add_sample(f"{name}_sum", labels, value.total)
                else:
                    family.add_sample(name, labels, float(value))
            yield family
