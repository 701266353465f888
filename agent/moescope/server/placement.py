"""Where an engine's experts are, for `rebalance plan`."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter

from moescope.server.agent import Agent


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(prefix="/api/v1")

    @routes.get("/placement")
    def placement(model: str | None = None, engine: str | None = None) -> dict[str, Any]:
        """The logical expert in each slot of each routed layer, -1 for none. `slots` is null if that is unknown."""
        with agent.monitor.lock:
            found = agent.monitor.find(model, engine)
            layers, placed, partial = found.model.layers, found.placement, found.partial
        return {
            "layers": layers,
            "devices": placed and placed.devices,
            "slots": placed and placed.slots.tolist(),
            "partial": partial,
        }

    return routes
