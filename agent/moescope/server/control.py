"""The routes behind `rebalance`."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from moescope.control.manual import Request
from moescope.errors import MoescopeError
from moescope.formats.bias import bias_document
from moescope.server.agent import Agent


class Freeze(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    frozen: bool


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(prefix="/api/v1/control")
    monitor, control = agent.monitor, agent.control

    @routes.get("")
    def status(model: str | None = None, engine: str | None = None) -> dict[str, Any]:
        """Each engine's settings in force, recommendations and latest journal entries."""
        with monitor.lock:
            engines = [monitor.find(model, engine)] if model or engine else monitor.engines
            described = [{"model": e.labels[0], "engine": e.labels[1]} | control.describe(e) for e in engines]
            return {"frozen": control.frozen, "engines": described}

    @routes.post("/actions")
    def act(request: Request, model: str | None = None, engine: str | None = None) -> dict[str, Any]:
        """Starts a change or a dry run. It has taken effect only once its `state` is "measuring" or "done"."""
        with monitor.lock:
            return control.submit(monitor.find(model, engine), request).describe()

    @routes.get("/actions/{id}")
    def progress(id: str) -> dict[str, Any]:
        """Its `state` is "sampling", "pending", "measuring", "done" or "failed"."""
        with monitor.lock:
            return control.job(id).describe()

    @routes.put("/freeze")
    def freeze(body: Freeze) -> Freeze:
        """Stops or restarts all automation, for every engine of this agent."""
        with monitor.lock:
            control.freeze(body.frozen)
        return body

    @routes.get("/bias")
    def bias(model: str | None = None, engine: str | None = None) -> dict[str, Any]:
        """The bias in force, as a bias file holds it."""
        with monitor.lock:
            found = monitor.find(model, engine)
            link = control.of(found).link
            if "bias" not in link.wanted.actions:
                raise MoescopeError("no bias is in force; fit one with `rebalance --bias BOUND`")
            return bias_document(found.model, link.wanted.dense(found.model)[1])

    return routes
