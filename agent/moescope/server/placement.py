"""The routes behind `rebalance plan` on a live engine."""

from __future__ import annotations

import io
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Response

from moescope.api.control import JobStatus
from moescope.api.placement import BalancerStatus, PlacementRequest
from moescope.errors import MoescopeError
from moescope.server.agent import Agent
from moescope.server.bodies import as_json
from moescope.server.control import Asker

RequestBody = Annotated[PlacementRequest, as_json(PlacementRequest)]


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(prefix="/placement")
    monitor, control = agent.monitor, agent.control

    @routes.get("/samples")
    def samples(model: str | None = None, engine: str | None = None) -> Response:
        """Routes [samples, layers, experts] of steps in the window, oldest first, as a NumPy `.npy` file."""
        with monitor.lock:
            if not (kept := monitor.find(model, engine).samples):
                raise MoescopeError("the window has too few tokens for a sample")
            np.save(file := io.BytesIO(), kept.counts())
        return Response(file.getvalue(), media_type="application/octet-stream")

    @routes.get("/balancer")
    def balancer(model: str | None = None, engine: str | None = None) -> BalancerStatus:
        """Whether a placement can be applied, and the topology to plan it for."""
        with monitor.lock:
            return control.of(monitor.find(model, engine)).placer.balancer()

    @routes.post("")
    def place(request: RequestBody, author: Asker, model: str | None = None, engine: str | None = None) -> JobStatus:
        """Has the engine move its experts. /api/v1/control/actions/ID tells how far that has come."""
        with monitor.lock:
            return control.jobs.add(control.of(monitor.find(model, engine)).placer.start(request, author)).status()

    return routes
