"""The faults that the demo's page can inject and heal, one at a time."""

from __future__ import annotations

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from moescope.health.verdict import numbers
from moescope.routing.model import Model

Kind = Literal["collapse", "expert"]

_COLLAPSED_LAYERS = 3
_BROKEN_EXPERT = 5


class Fault(BaseModel):
    injected: bool
    kind: Kind = "collapse"

    @property
    def current(self) -> Kind | None:
        return self.kind if self.injected else None

    def routes(self) -> APIRouter:
        routes = APIRouter()

        @routes.put("/api/v1/demo")
        def write(wanted: Fault) -> Fault:
            self.kind, self.injected = wanted.kind, wanted.injected
            return self

        return routes


def collapsed_rows(model: Model) -> slice:
    middle = len(model.layers) // 2
    return slice(middle, middle + _COLLAPSED_LAYERS)


def broken_expert(model: Model) -> tuple[int, int]:
    """Its layer's row, and its number."""
    return len(model.layers) // 3, _BROKEN_EXPERT % model.experts


def note(kind: Kind | None, model: Model) -> str | None:
    if kind == "collapse":
        layers = numbers("layer", model.layers[collapsed_rows(model)])
        return f"Injected fault: the demo has collapsed the router of {layers}."
    if kind == "expert":
        row, expert = broken_expert(model)
        return f"Injected fault: the demo has zeroed the weights of expert {expert} in layer {model.layers[row]}."
    return None
