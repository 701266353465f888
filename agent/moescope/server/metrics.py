"""The routes for Prometheus and for probes."""

from __future__ import annotations

import time
import zlib

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from moescope.collectors.experts import expert_series
from moescope.collectors.scrape import exposition
from moescope.server.agent import Agent

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_STUCK_SECONDS = 30


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(default_response_class=PlainTextResponse)

    @routes.get("/metrics")
    def metrics(request: Request) -> Response:
        """Everything but the series of single experts."""
        with agent.monitor.lock:
            samples = agent.scrape.samples()
            agent.monitor.ledger.save()
        return _scraped(request, exposition(samples))

    @routes.get("/metrics/experts")
    def experts(request: Request) -> Response:
        """The routes of every expert, for a slower scrape."""
        return _scraped(request, expert_series(agent.monitor))

    @routes.get("/healthz", responses={503: {"description": "The agent's loop is stuck."}})
    async def healthz() -> Response:
        """Whether the agent itself works. It says nothing about the model."""
        stuck = time.monotonic() - agent.ticked > _STUCK_SECONDS
        return PlainTextResponse("stuck\n" if stuck else "ok\n", 503 if stuck else 200)

    return routes


def _scraped(request: Request, text: bytes) -> Response:
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(text, media_type=_TEXT_FORMAT)
    # The fastest level already shrinks this text twentyfold.
    return Response(zlib.compress(text, 1, 31), media_type=_TEXT_FORMAT, headers={"Content-Encoding": "gzip"})
