"""Reads a request's body as one of the API's dataclasses."""

import json

from pydantic import BeforeValidator, TypeAdapter


def as_json(kind: type) -> BeforeValidator:
    """pydantic builds a strict dataclass from JSON text, but not from the dictionary that FastAPI has made of it."""
    adapter: TypeAdapter[object] = TypeAdapter(kind)
    return BeforeValidator(lambda body: adapter.validate_json(json.dumps(body, default=str)))
