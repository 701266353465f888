"""A running engine's load file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from moescope.errors import MoescopeError
from moescope.formats import load_document

if TYPE_CHECKING:
    from moescope.server.agent import Agent


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(prefix="/api/v1")

    @routes.get("/load")
    def load(
        model: str | None = None, engine: str | None = None, over: Literal["total", "window"] = "total"
    ) -> JSONResponse:
        """A load file of all that the engine has routed, or of the sliding window."""
        with agent.monitor.lock:
            found = agent.monitor.find(model, engine)
            facts, tally = found.model, found.window if over == "window" else found.totals()
        if not tally.counts.any():
            raise MoescopeError(f"the engine has routed nothing {'in the window' if over == 'window' else 'yet'}")
        return JSONResponse(load_document(facts, tally))

    return routes
