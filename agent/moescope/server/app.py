"""The FastAPI application."""

from __future__ import annotations

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from moescope import __version__
from moescope.demo.fault import Fault
from moescope.errors import MoescopeError
from moescope.server import control, health, load, metrics, placement, views
from moescope.server.agent import Agent
from moescope.server.guard import Guard

_PAGE = Path(__file__).with_name("page")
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
    for part in (metrics, health, load, placement, control):
        app.include_router(part.router(agent))
    app.include_router(views.router(agent, fault))
    if fault is not None:
        app.include_router(fault.routes())
    app.mount("/page", StaticFiles(directory=_PAGE))

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": "default-src 'self'"})

    @app.exception_handler(MoescopeError)
    def refused(_: Request, error: MoescopeError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        # The default answer repeats the input, and fails on a NaN in it.
        faults = (f"{'.'.join(map(str, fault['loc'][1:] or fault['loc']))}: {fault['msg']}" for fault in error.errors())
        return JSONResponse({"detail": "; ".join(faults).encode(errors="replace").decode()}, 422)

    return app
