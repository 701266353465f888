"""The routes behind `rebalance`."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Depends
from pydantic import BaseModel, ConfigDict

from moescope.api.control import Author, ControlStatus, JobStatus, Request
from moescope.control.changes import combined
from moescope.control.status import biases_in_force
from moescope.errors import MoescopeError
from moescope.formats.bias import bias_document
from moescope.server.agent import Agent
from moescope.server.bodies import as_json

RequestBody = Annotated[Request, as_json(Request)]


def _author(by: str = "", reason: str = "") -> Author:
    """In the query, where an agent of an earlier release ignores it."""
    author = Author(by, reason)
    author.check()
    return author


Asker = Annotated[Author, Depends(_author)]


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
    def act(request: RequestBody, author: Asker, model: str | None = None, engine: str | None = None) -> JobStatus:
        """Starts a change or a dry run. It has taken effect only once its `state` is "measuring" or "done"."""
        with monitor.lock:
            return control.submit(monitor.find(model, engine), request, author).status()

    @routes.get("/actions/{id}")
    def progress(id: str) -> JobStatus:
        """How far a change or a dry run has come."""
        with monitor.lock:
            return control.jobs.find(id).status()

    @routes.put("/freeze")
    def freeze(body: Freeze, author: Asker) -> Freeze:
        """Stops or restarts all automation, for every engine of this agent."""
        with monitor.lock:
            control.freeze(body.frozen, author)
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
