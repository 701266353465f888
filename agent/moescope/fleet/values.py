"""Turns a change into the plain values that travel between pods, and back."""

import numpy as np

from moescope.api.control import Author
from moescope.api.fleet import Values
from moescope.control.changes import Change
from moescope.errors import MoescopeError
from moescope.routing.actions import ACTIONS
from moescope.routing.model import Model
from moescope.routing.tuning import layer_rows

_WHOLE = {"cache_size": int, "paused": bool}


def values_of(change: Change) -> Values:
    values = np.asarray(getattr(change.tuning, change.action), np.float64)
    return Values(change.action, change.text, list(change.tuning.layers), values.ravel().tolist())


def change_from(shared: Values, model: Model, author: Author) -> Change:
    """Raises MoescopeError if the values do not fit the model."""
    if (action := ACTIONS.get(shared.action)) is None:
        raise MoescopeError(f"this release has no action {shared.action!r}")
    width = (model.experts,) if action.name == "bias" else ()
    rows = layer_rows(shared.layers, model) if action.router else None
    size = 1 if rows is None else rows.sum() * np.prod(width)
    if len(shared.values) != size or not np.isfinite(shared.values).all():
        raise MoescopeError(f"the values of {shared.text} do not fit this model")
    if rows is None:
        action.check(shared.values[0])
        change = Change.of(action.name, "manual", _WHOLE.get(action.name, float)(shared.values[0]), model)
    else:
        values = np.zeros((len(model.layers), *width))
        values[rows] = np.reshape(shared.values, (-1, *width))
        change = Change.of(action.name, "manual", values, model, rows)
        change.tuning.check(model.experts)
    change.author = author
    return change
