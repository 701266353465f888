"""The routes behind `moescope check`."""

from __future__ import annotations

import io

from fastapi import APIRouter, Response

from moescope.api.check import CheckReport, CheckStatus
from moescope.formats.check import dump_check
from moescope.server.agent import Agent
from moescope.server.views import json_response


def router(agent: Agent) -> APIRouter:
    routes = APIRouter()
    monitor = agent.monitor

    @routes.get("/check", response_model=CheckStatus)
    def describe(model: str | None = None, engine: str | None = None) -> Response:
        """The latest check of each replica, and why checks do not run."""
        with monitor.lock:
            return json_response(agent.control.of(monitor.find(model, engine)).checker.describe())

    @routes.post("/check", response_model=CheckStatus)
    def start(model: str | None = None, engine: str | None = None) -> Response:
        """Starts a check. It has ended when `running` is false again."""
        with monitor.lock:
            checker = agent.control.of(monitor.find(model, engine)).checker
            checker.ask()
            return json_response(checker.describe())

    @routes.get("/check/file", response_class=Response)
    def download(model: str | None = None, engine: str | None = None, replica: int | None = None) -> Response:
        """The latest check of a replica, by default the worst, as a file."""
        with monitor.lock:
            check = agent.control.of(monitor.find(model, engine)).checker.latest(replica)
        dump_check(file := io.BytesIO(), check)
        return Response(file.getvalue(), media_type="application/octet-stream")

    @routes.post("/check/holders", response_model=CheckReport)
    def place(report: CheckReport, model: str | None = None, engine: str | None = None) -> Response:
        """Adds the ranks and GPUs to a report that was made from such a file. It changes nothing."""
        with monitor.lock:
            return json_response(agent.control.of(monitor.find(model, engine)).checker.placed(report))

    return routes
