"""Gives the sidecar the engine's API key, which its checks need. No message here may quote what could be a key."""

from __future__ import annotations

import re

from moescope.errors import MoescopeError
from moescope.kube.environment import command_line, find
from moescope.kube.sidecar import Json, variable

_ANNOTATION = "moescope.io/api-key-secret"
_VLLM_KEY = "VLLM_API_KEY"
_NOTE = f"the engine has an API key, which checks need; name its Secret in the annotation {_ANNOTATION}"
# Kubernetes' own rules for the two names. It would refuse a pod that breaks them.
_WORD = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SECRET = re.compile(rf"(?=[^/]{{1,253}}/){_WORD}(\.{_WORD})*/(?!\.\.|\.$)[A-Za-z0-9_.-]{{1,253}}")


def for_sidecar(engine: Json, annotations: Json) -> tuple[list[Json], list[str]]:
    """The sidecar's variables, and notes for the user."""
    if _ANNOTATION in annotations:
        return [variable("MOESCOPE_CHECK__API_KEY", _optional(_secret(str(annotations[_ANNOTATION]))))], []
    entry = find(engine["env"], _VLLM_KEY) or {}
    notes = [_NOTE] if "--api-key" in command_line(engine) else []
    if source := entry.get("valueFrom"):
        return [variable(_VLLM_KEY, _optional(source))], notes
    value = str(entry.get("value") or "")
    if "$(" in value:  # It names a variable that the sidecar does not have.
        return [], [_NOTE]
    return [variable(_VLLM_KEY, value)] if value else [], notes


def _secret(text: str) -> Json:
    if not _SECRET.fullmatch(text):
        raise MoescopeError(f"write the annotation {_ANNOTATION} as SECRET/KEY: a Secret's name and a key in it")
    name, key = text.split("/")
    return {"secretKeyRef": {"name": name, "key": key}}


def _optional(source: Json) -> Json:
    """A sidecar that waited for a missing Secret would keep the engine from starting."""
    return {kind: named | ({"optional": True} if kind.endswith("KeyRef") else {}) for kind, named in source.items()}
