"""Reads a JSON file, checking the sizes of its arrays on the text. Parsed JSON takes up to 25 times the memory."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from moescope.errors import MoescopeError, within
from moescope.formats.recording import SMALL_BYTES, check_text_size

Axes = tuple[tuple[str, int], ...]  # The name and the limit of each axis of an array, innermost first.
Schema = Axes | dict[str, "Schema"]  # An array, or an object's keys. A value without axes must be small.

_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


def read_json(path: Path, schema: Schema) -> Any:
    """The file's content. A large file loses the keys that `schema` lacks, which are never parsed."""
    check_text_size(path)
    try:
        return _parse(path.read_bytes().removeprefix(codecs.BOM_UTF8), "the file", schema)
    except json.JSONDecodeError as error:
        cut_short = error.pos >= len(error.doc.rstrip())
        cause = "it ends too early, so it is truncated" if cut_short else f"{error.msg}, line {error.lineno}"
    except msgspec.DecodeError as error:
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply"
    except (MoescopeError, UnicodeDecodeError):
        raise
    except ValueError:
        cause = "it holds a number with thousands of digits"
    raise MoescopeError(f"not valid JSON: {cause}")


def _parse(text: bytes | memoryview, name: str, schema: Schema) -> Any:
    if len(text) <= SMALL_BYTES:
        return json.loads(str(text, "utf-8"))
    if not isinstance(schema, dict):
        _check_array(bytes(text), name, schema)
        return msgspec.json.decode(text)
    if re.match(rb"\s*\[", text):  # A bare list stands for the object's first key.
        return _parse(text, *next(iter(schema.items())))
    if not re.match(rb"\s*\{", text):
        raise MoescopeError(f"{name} must be a JSON object, saved as UTF-8")
    keys = msgspec.defstruct("Keys", [(key, msgspec.Raw, None) for key in schema])
    try:
        values = msgspec.json.decode(text, type=keys)
    except msgspec.DecodeError:  # Python writes NaN and Infinity, which JSON lacks and an unused key may hold.
        text = bytes(text).replace(b"NaN", b"null").replace(b"-Infinity", b"null").replace(b"Infinity", b"null")
        values = msgspec.json.decode(text, type=keys)
    return {key: _parse(memoryview(raw), key, schema[key]) for key in schema if (raw := getattr(values, key))}


def _check_array(text: bytes, name: str, axes: Axes) -> None:
    """Finds the shape from the brackets and commas alone: in a regular array, every list repeats its first item's."""
    if not axes:
        within(f"bytes of {name}", len(text), SMALL_BYTES)
    if b'"' in text or b"{" in text:
        raise MoescopeError(f"{name} must hold only numbers")
    marks, item = text.translate(None, _ALL_BUT_PUNCTUATION), b""
    depth = next((depth for depth in range(len(axes) + 1) if not marks.startswith(b"[", depth)), None)
    if depth is None:
        raise MoescopeError(f"{name} is nested too deeply: its shape may have up to {len(axes)} axes")
    for level, (what, limit) in enumerate(axes[:depth], 1):
        start, end = depth - level, marks.find(b"]" * level) + level  # of the first list at this level
        size = marks.count(item + b",", start, end) + 1
        if end - start != size * (len(item) + 1) + 1 or not marks.endswith(item + b"]", start, end):
            raise MoescopeError(f"{name} is ragged or truncated: its rows differ in length")
        within(what, size, limit)
        item = marks[start:end]
