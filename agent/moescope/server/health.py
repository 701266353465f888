"""The route that a gateway polls, and those behind `moescope baseline`."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Body, Response

from moescope.api.health import BaselineStatus, EngineCondition, Gateway
from moescope.errors import MoescopeError
from moescope.formats import load_document, read_load_document
from moescope.health.baseline import Baseline
from moescope.monitor.status import blindness
from moescope.server.agent import Agent
from moescope.server.views import json_response, matching


def router(agent: Agent) -> APIRouter:
    routes = APIRouter()
    monitor = agent.monitor

    @routes.head("/gateway", include_in_schema=False)
    @routes.get("/gateway", response_model=Gateway, responses={503: {"description": "A critical condition holds."}})
    def gateway(model: str | None = None, engine: str | None = None) -> Response:
        """503 while a critical condition holds. Not knowing is 200: a monitor's fault must not take a model away."""
        with monitor.lock:
            asked = [found for found in matching(monitor, model, engine) if not found.stale]
            # An engine that has ended does not speak for the one that replaced it.
            asked = [found for found in asked if found.ranks] or asked
            ill = [found for found in asked if found.health.critical]
            conditions = [
                EngineCondition(**vars(condition), model=found.labels[0], engine=found.labels[1])
                for found in ill
                for condition in found.health.describe().verdicts
                if condition.severity == "critical"
            ]
            if ill:
                body = Gateway("retesting" if all(found.health.retesting for found in ill) else "critical", conditions)
            else:
                watched = [found for found in asked if (found.ranks or found.replayed) and not blindness(found)]
                body = Gateway("ok" if any(found.health.judged for found in watched) else "unknown", [])
        return json_response(body, 503 if body.status == "critical" else 200, {"Cache-Control": "no-store"})

    @routes.get("/baseline")
    def describe(model: str | None = None, engine: str | None = None) -> BaselineStatus:
        """The baseline's state."""
        with monitor.lock:
            return monitor.find(model, engine).health.describe_baseline()

    @routes.get("/baseline/load")
    def export(model: str | None = None, engine: str | None = None) -> Response:
        """The baseline, as a load file."""
        with monitor.lock:
            found = monitor.find(model, engine)
            baseline = found.health.baseline
            found.health.judge.require_enough(baseline)
        return json_response(load_document(baseline.origin or found.model, baseline.tally))

    @routes.put("/baseline")
    def pin(
        load: Annotated[dict[str, Any] | None, Body()] = None,
        model: str | None = None,
        engine: str | None = None,
        force: bool = False,
    ) -> BaselineStatus:
        """Pins the load file in the body, or else the present baseline. Another checkpoint's needs `force`."""
        recording = None if load is None else read_load_document(load)
        with monitor.lock:
            found = monitor.find(model, engine)
            baseline = None if recording is None else Baseline.of(recording, found.model)
            if baseline and baseline.foreign_to(found.model) and not force:
                raise MoescopeError("that baseline comes from another checkpoint; give --force to pin it all the same")
            found.health.pin(baseline)
            return found.health.describe_baseline()

    @routes.delete("/baseline")
    def reset(model: str | None = None, engine: str | None = None) -> BaselineStatus:
        """Forgets the baseline, pinned or learned, and takes the latest check as the reference."""
        with monitor.lock:
            found = monitor.find(model, engine)
            if not (found.health.suspect and found.health.describe_baseline().file):  # That one cannot be reset.
                found.health.reset()
            agent.control.of(found).checker.accept()
            return found.health.describe_baseline()

    return routes
