"""The collapse that the demo's page can inject and heal."""

from __future__ import annotations

from fastapi import APIRouter
from pydantic import BaseModel

from moescope.health.verdict import numbers
from moescope.routing.model import Model


class Fault(BaseModel):
    injected: bool

    def note(self, model: Model) -> str:
        layers = numbers("layer", model.layers[faulty_rows(len(model.layers))])
        return f"Injected fault: the demo has collapsed the router of {layers}."

    def routes(self) -> APIRouter:
        routes = APIRouter()

        @routes.put("/api/v1/demo")
        def write(wanted: Fault) -> Fault:
            self.injected = wanted.injected
            return self

        return routes


def faulty_rows(layers: int) -> slice:
    return slice(layers // 2, layers // 2 + 3)
