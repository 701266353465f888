"""The FastAPI application, with the routes for Prometheus, probes and the page."""

from __future__ import annotations

import time
from collections.abc import Iterable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from isal import isal_zlib

from moescope import __version__
from moescope.collectors.experts import expert_series
from moescope.collectors.text import CONTENT_TYPE, exposition
from moescope.demo.fault import Fault
from moescope.errors import MoescopeError
from moescope.server import check, control, fleet, health, placement, views
from moescope.server.agent import Agent
from moescope.server.guard import Guard
from moescope.server.viewer import live_page

_STUCK_SECONDS = 30
_REFUSALS = {400: "It cannot be done as asked.", 401: "The token is missing or wrong.", 422: "A value is not valid."}


def create_app(agent: Agent, fault: Fault | None = None) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from outside.
    app = FastAPI(
        title="moescope",
        version=__version__,
        openapi_url="/api/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        responses={status: {"description": text} for status, text in _REFUSALS.items()},
    )
    app.add_middleware(Guard, tokens=lambda: agent.tokens)
    parts = health, check, control, placement, fleet
    for routes in (views.router(agent, fault), *(part.router(agent) for part in parts)):
        app.include_router(routes, prefix="/api/v1", dependencies=[Depends(agent.catch_up)])
    if fault is not None:
        app.include_router(fault.routes())

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics(request: Request) -> Response:
        """Everything but the series of single experts."""
        agent.catch_up()
        with agent.monitor.lock:
            samples = agent.scrape.samples()
            agent.monitor.ledger.save()
        return _scraped(request, [exposition(samples)])

    @app.get("/metrics/experts", response_class=PlainTextResponse)
    def experts(request: Request) -> Response:
        """The routes of every expert, for a slower scrape."""
        agent.catch_up()
        return _scraped(request, expert_series(agent.monitor))

    @app.get("/healthz", response_class=PlainTextResponse, responses={503: {"description": "Its loop is stuck."}})
    async def healthz() -> Response:
        """Whether the agent itself works. It says nothing about the model."""
        stuck = time.monotonic() - agent.ticked > _STUCK_SECONDS
        return PlainTextResponse("stuck\n" if stuck else "ok\n", 503 if stuck else 200)

    @app.get("/", include_in_schema=False)
    def page() -> HTMLResponse:
        return HTMLResponse(live_page(), headers={"Cache-Control": "no-cache"})

    @app.exception_handler(MoescopeError)
    def refused(_: Request, error: MoescopeError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        # The default answer repeats the input, and fails on a NaN in it.
        faults = (f"{'.'.join(map(str, fault['loc'][1:] or fault['loc']))}: {fault['msg']}" for fault in error.errors())
        return JSONResponse({"detail": "; ".join(faults).encode(errors="replace").decode()}, 422)

    return app


def _scraped(request: Request, pieces: Iterable[bytes]) -> Response:
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(b"".join(pieces), media_type=CONTENT_TYPE)
    # Each piece is packed while it is still in the processor's cache. This level shrinks the text fifteenfold.
    packer = isal_zlib.compressobj(level=1, wbits=31)
    packed = b"".join([*map(packer.compress, pieces), packer.flush()])
    return Response(packed, media_type=CONTENT_TYPE, headers={"Content-Encoding": "gzip"})
