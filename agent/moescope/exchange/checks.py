"""How a check travels, both ends: the agent names its request, and each rank leaves what it saw of it in one file."""

from __future__ import annotations

import re
import secrets

import numpy as np

from moescope.exchange.folder import Folder
from moescope.exchange.frames import BadFrame, read_frame, write_frame
from moescope.exchange.users import ENGINE_UID
from moescope.routing.check import Sketches
from moescope.routing.check_input import MAX_TOKENS
from moescope.routing.model import Model

PREFIX = "moescope-check-"
_ID = re.compile(PREFIX + "[0-9a-f]{16}")


def new_check_id() -> str:
    return PREFIX + secrets.token_hex(8)


def check_id(request: str) -> str | None:
    """The check that a request belongs to, if any. Engines add text of their own around the id that they are given."""
    found = _ID.search(request)
    return found and found[0]


def write_sketches(folder: Folder, instance: str, id: str, sketches: Sketches) -> None:
    arrays = {"seen": sketches.seen, "logits": sketches.logits, "ids": sketches.ids}
    write_frame(folder.check(instance), {"id": id}, arrays)


def read_sketches(folder: Folder, instance: str, id: str, model: Model) -> Sketches | None:
    """Of the rank's own layers and MAX_TOKENS tokens. None until it has written some for this check."""
    try:
        header, arrays = read_frame(folder.check(instance), ENGINE_UID)
    except (OSError, BadFrame):
        return None
    blank = Sketches.blank(len(model.layers), MAX_TOKENS, model.top_k)
    expected = {name: (values.shape, values.dtype) for name, values in vars(blank).items() if values is not None}
    if (
        header.get("id") != id
        or {name: (each.shape, np.dtype(each.dtype)) for name, each in arrays.items()} != expected
    ):
        return None
    return Sketches(**arrays)
