"""The routes behind `rebalance`."""

from __future__ import annotations

import json
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter

from moescope.api.control import ControlStatus, JobStatus, Request
from moescope.control.changes import combined
from moescope.control.status import biases_in_force
from moescope.errors import MoescopeError
from moescope.formats.bias import bias_document
from moescope.server.agent import Agent

# pydantic builds a strict dataclass from JSON text, but not from the dictionary that FastAPI has made of the text.
_REQUEST = TypeAdapter(Request)
RequestBody = Annotated[Request, BeforeValidator(lambda body: _REQUEST.validate_json(json.dumps(body, default=str)))]


class Freeze(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    frozen: bool


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(prefix="/control")
    monitor, control = agent.monitor, agent.control

    @routes.get("")
    def status(model: str | None = None, engine: str | None = None) -> ControlStatus:
        """Each engine's changes in force, recommendations and latest journal entries."""
        with monitor.lock:
            engines = [monitor.find(model, engine)] if model or engine else monitor.engines
            return ControlStatus(control.frozen, [control.describe(each) for each in engines])

    @routes.post("/actions")
    def act(request: RequestBody, model: str | None = None, engine: str | None = None) -> JobStatus:
        """Starts a change or a dry run. It has taken effect only once its `state` is "measuring" or "done"."""
        with monitor.lock:
            return control.submit(monitor.find(model, engine), request).status()

    @routes.get("/actions/{id}")
    def progress(id: str) -> JobStatus:
        """How far a change or a dry run has come."""
        with monitor.lock:
            return control.job(id).status()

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
            if not (changes := biases_in_force(control.of(found).reconciler)):
                raise MoescopeError("no bias is in force from this agent; fit one with `rebalance --bias BOUND`")
            return bias_document(found.model, combined(changes, found.model).dense(found.model)[1])

    return routes
