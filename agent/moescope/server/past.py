"""The answers that the page draws: the heatmap of any moment, the trends and the timeline."""

from __future__ import annotations

import base64
import time
from dataclasses import replace
from typing import Any

import numpy as np

from moescope.api.control import JournalEntry
from moescope.api.status import EngineTimeline, Event, Heatmap, Over, RecentTrends, Series
from moescope.errors import MoescopeError
from moescope.monitor.engine import Engine
from moescope.monitor.status import is_finished_replay
from moescope.monitor.timeline import KEPT, Timeline
from moescope.monitor.window import SHARE_LEVELS, TRENDS, Point, unpacked_shares
from moescope.routing.measures import Measures, ratio, shares
from moescope.routing.steps import Array
from moescope.routing.tally import Tally

_BASELINE_DIGITS = 6


def shown_window(engine: Engine) -> Tally:
    """The sliding window, or all of a finished replay, which would soon slide out of it."""
    return engine.totals() if is_finished_replay(engine) else engine.window


def heatmap_now(engine: Engine, turn: int | None) -> Heatmap:
    """With a `turn`, only the judge's tokens since then, so that the heatmap shows what the verdicts say."""
    if is_finished_replay(engine):
        return _heatmap(engine, "replay", engine.totals())
    if turn is None or not engine.window.tokens.any() or turn > engine.health.judge.tokens:
        return _heatmap(engine, "window", engine.window)
    return _heatmap(engine, "latest", engine.health.judge.since(turn))


def heatmap_at(engine: Engine, unix: float) -> Heatmap:
    """Without routes where the history has none for that time."""
    offset, tally = _unix_offset(), Tally.zeros(len(engine.model.layers), engine.model.experts)
    for point in (*engine.history.recent, *engine.history.hour):
        began, ended = point.at + offset - point.seconds, point.at + offset
        if began <= unix <= ended:
            if point.shares is not None and point.routes is not None:
                counts = np.nan_to_num(unpacked_shares(point.shares)) * point.routes[:, None]
                tally = replace(tally, counts=counts, tokens=point.routes / engine.model.top_k)
            return replace(_heatmap(engine, "past", tally), times=[began, ended])
    return _heatmap(engine, "past", tally)


def baseline_shares(engine: Engine) -> list[Series] | None:
    return rounded(shares(engine.health.baseline.tally.counts), _BASELINE_DIGITS) if engine.health.judge.ready else None


def trends(kept: list[Point], layers: tuple[int, ...], layer: int | None, now: float, *, packed: bool) -> RecentTrends:
    """The mean of layers, or one `layer` with its experts' shares. It needs no lock."""
    if layer is not None and layer not in layers:
        raise MoescopeError(f"layer {layer} is not one of the model's routed layers")
    rows = slice(None) if layer is None else [layers.index(layer)]
    values = np.array([point.trends for point in kept]).reshape(-1, len(TRENDS), len(layers))[:, :, rows]
    means = dict(zip(TRENDS, rounded(ratio(np.nansum(values, axis=2), np.isfinite(values).sum(axis=2)).T), strict=True))
    ages, seconds = [round(now - point.at, 2) for point in kept], [round(point.seconds, 2) for point in kept]
    answer = RecentTrends(ages, means, None, seconds, now + _unix_offset())
    if layer is None:
        return answer
    of_layer = [_shares_in(point, layers.index(layer)) for point in kept]
    if packed:
        encoded = [None if own is None else base64.b64encode(own.tobytes()).decode() for own in of_layer]
        return replace(answer, packed=encoded, levels=SHARE_LEVELS.tolist())
    return replace(answer, shares=[None if own is None else rounded(unpacked_shares(own), 5) for own in of_layer])


def timeline(own: Timeline, journal: list[JournalEntry]) -> EngineTimeline:
    actions = [Event(entry.time, "action", _action(entry)) for entry in journal[:KEPT]]
    return EngineTimeline(own.episodes, sorted([*own.events, *actions], key=lambda event: event.time))


def rounded(values: Array, digits: int = 4) -> Any:
    return values.astype(np.float64).round(digits).tolist()


def by_measure(measures: Measures) -> dict[str, Array]:
    return vars(measures) | {"overflow": measures.overflow}


def _heatmap(engine: Engine, over: Over, tally: Tally) -> Heatmap:
    measures = by_measure(Measures.of(tally, engine.model.top_k)) if over in ("latest", "past") else {}
    counts = tally.counts if tally.counts.dtype.kind != "f" else np.rint(tally.counts).astype(np.int64)
    by_layer = {name: rounded(values) for name, values in measures.items() if np.isfinite(values).any()}
    return Heatmap(engine.model.layers, counts.tolist(), over, float(tally.tokens.max()), by_layer=by_layer)


def _shares_in(point: Point, row: int) -> Array | None:
    return point.shares[row] if point.shares is not None and point.shares[row].any() else None


def _action(entry: JournalEntry) -> str:
    who = ": ".join(filter(None, (entry.by or entry.source, entry.reason)))
    return f"{entry.outcome.replace('_', ' ').capitalize()} ({who}): {entry.text}"


def _unix_offset() -> float:
    return time.time() - time.monotonic()
