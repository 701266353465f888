"""The JSON that the page and `moescope status` show. A value that is not known is null."""

from __future__ import annotations

from typing import Any

import numpy as np
from fastapi import APIRouter, Response
from pydantic_core import to_json

from moescope import __version__
from moescope.demo.fault import Fault
from moescope.errors import MoescopeError
from moescope.monitor.engine import Engine
from moescope.monitor.window import TRENDS
from moescope.routing.measures import balancedness, layer_mean, ratio, step_time_quantile
from moescope.routing.steps import PHASES, Array
from moescope.server.agent import Agent


def router(agent: Agent, fault: Fault | None) -> APIRouter:
    routes = APIRouter(prefix="/api/v1")
    monitor = agent.monitor

    @routes.get("/status")
    def status() -> Response:
        """The agent, its GPUs, and each engine's signals, conditions and controller."""
        with monitor.lock:
            settings = monitor.settings()
            return _json(
                version=__version__,
                dir=str(monitor.folder.root),
                profile=settings.profile,
                window_seconds=settings.window_seconds,
                problems=agent.problems,
                notes=list(monitor.notes),
                demo=fault,
                engines=[_engine(engine) | {"control": agent.control.describe(engine)} for engine in monitor.engines],
                gpus=agent.gpus.snapshot(),
                gpu_problem=agent.gpus.problem,
            )

    @routes.get("/heatmap")
    def heatmap(model: str | None = None, engine: str | None = None) -> Response:
        """The routes of each layer and expert in the window."""
        with monitor.lock:
            found = monitor.find(model, engine)
            layers, counts = found.model.layers, found.window.counts
        return _json(layers=layers, counts=counts.tolist())

    @routes.get("/history")
    def history(model: str | None = None, engine: str | None = None, layer: int | None = None) -> Response:
        """The last two minutes of the trends: the mean of layers, or one `layer` with its experts' shares."""
        with monitor.lock:
            found = monitor.find(model, engine)
            points, now, layers = list(found.history.points), found.now, found.model.layers
        trends = np.array([point.trends for point in points]).reshape(-1, len(TRENDS), len(layers))
        shares = None
        if layer is None:
            values = ratio(np.nansum(trends, axis=2), np.isfinite(trends).sum(axis=2))
        elif layer in layers:
            row = layers.index(layer)
            values = trends[:, :, row]
            shares = [None if point.shares is None else _rounded(point.shares[row], 5) for point in points]
        else:
            raise MoescopeError(f"layer {layer} is not one of the model's routed layers")
        return _json(
            ages=[round(now - point.at, 1) for point in points],
            trends=dict(zip(TRENDS, _rounded(values.T), strict=True)),
            shares=shares,
        )

    return routes


def _engine(engine: Engine) -> dict[str, Any]:
    model, identity, window = engine.model, engine.latest.identity, engine.window
    measures = vars(engine.measures) | {"overflow": engine.measures.overflow}
    return {
        "model": engine.labels[0],
        "engine": engine.labels[1],
        "kind": identity.kind,
        "version": identity.version,
        "checkpoint": model.fingerprint,
        "layers": model.layers,
        "experts": model.experts,
        "top_k": model.top_k,
        "up": engine.up,
        "stale": engine.stale,
        "partial": engine.partial,
        "age_seconds": engine.age,
        "ranks": [
            {
                "instance": state.instance,
                "rank": state.identity.rank,
                "age_seconds": max(0, engine.now - state.beat),
                "gpus": state.identity.gpus,
                **{
                    topic: getattr(state.reports, topic) for topic in ("process", "error", "unseen", "note", "steering")
                },
            }
            for state in engine.ranks
        ],
        "window_tokens": window.tokens.max(),
        "tokens_per_second": dict(zip(PHASES, engine.tokens_per_second.tolist(), strict=True)),
        "step_p95_seconds": {p: step_time_quantile(b, 0.95) for p, b in zip(PHASES, window.step_buckets, strict=True)},
        "activation_ratios": model.activation_ratios(),
        "overflow_kind": "dropped" if window.droppable.any() else "modelled",
        "device_shares": _rounded(ratio(window.device_routes.sum(axis=0), window.device_routes.sum())),
        "balancedness": balancedness(window.device_routes),
        "mean": {name: layer_mean(values) for name, values in measures.items()},
        "by_layer": {name: _rounded(values) for name, values in measures.items()},
        "health": engine.health.describe() | ({"verdicts": [], "judged": False} if engine.stale else {}),
    }


def _rounded(values: Array, digits: int = 4) -> Any:
    return values.astype(np.float64).round(digits).tolist()


def _json(**fields: Any) -> Response:
    return Response(to_json(fields, inf_nan_mode="null"), media_type="application/json")
