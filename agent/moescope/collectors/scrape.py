"""Runs the collectors for /metrics, so that one that fails takes no other with it."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from moescope.collectors.metric import Collector, Metric, Sample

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
