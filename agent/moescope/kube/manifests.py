"""Injection into a file of manifests, read and written as kubectl understands YAML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import yaml

from moescope.errors import MoescopeError
from moescope.kube import injection
from moescope.kube.sidecar import Json, Options

MAX_CHARACTERS = 16 << 20
_MAX_VALUES = 500_000
_MAX_DEPTH = 100
_TAG = "tag:yaml.org,2002:"
# Text that kubectl reads as a boolean or a number unless it is quoted, and PyYAML does not.
_NEEDS_QUOTES = re.compile(r"[yYnN]|[-+]?\.?[0-9][0-9a-fA-FxXoO_.+-]*")


class _Loader(yaml.CSafeLoader):
    """Keeps what only PyYAML would convert (dates, 12:30, =) as the text that kubectl sees."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("timestamp", "value") or (kind in ("int", "float") and ":" in node.value):
            return node.value
        return super().construct_object(node, deep)


class _Dumper(yaml.CSafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        style = "|" if "\n" in value else "'" if _NEEDS_QUOTES.fullmatch(value) else None
        return self.represent_scalar(f"{_TAG}str", value, style)


_Dumper.add_representer(str, _Dumper.text)


def rewrite(text: str, options: Options | None) -> tuple[str, list[str]]:
    """The manifests with moescope added, or removed if `options` is None, and notes for the user.

    If some pod templates carry the label, only those are injected; otherwise all that do not refuse it are.
    """
    documents = _load(text)
    pods = [found for document in documents for found in _pods(document, "the manifest")]
    if not pods:
        raise MoescopeError("the manifest has no pod or pod template; pass a Deployment, StatefulSet, Pod or the like")
    notes: list[str] = []
    chosen = _chosen(pods) if options else pods
    for owner, pod in chosen:
        try:
            changed, said = injection.inject(pod, options) if options else (injection.remove(pod), [])
        except MoescopeError as error:
            raise MoescopeError(f"{owner}: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise MoescopeError(f"{owner} is not a valid pod ({error!r}); check it with kubectl --dry-run") from None
        pod.clear()
        pod.update(changed)
        notes += [f"{owner}: {note}" for note in said]
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20), notes


def _chosen(pods: list[tuple[str, Json]]) -> list[tuple[str, Json]]:
    for wanted in ("true", None):
        if chosen := [(owner, pod) for owner, pod in pods if injection.label(pod) == wanted]:
            return chosen
    raise MoescopeError(f'every pod template opts out; set its label {injection.LABEL} to "true", in quotes')


def _pods(node: Any, owner: str) -> Iterator[tuple[str, Json]]:
    """Whatever has spec.containers, at any depth, which covers lists and custom resources such as LeaderWorkerSet."""
    if isinstance(node, dict):
        metadata, spec = node.get("metadata"), node.get("spec")
        if "kind" in node and isinstance(metadata, dict):
            owner = f"{node['kind']}/{metadata.get('name', '')}"
        if isinstance(spec, dict) and isinstance(spec.get("containers"), list):
            if not isinstance(metadata or {}, dict) or not isinstance((metadata or {}).get("labels") or {}, dict):
                raise MoescopeError(f"{owner} has invalid metadata; check it with kubectl --dry-run")
            yield owner, node
            return
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _pods(child, owner)


def _load(text: str) -> list[Any]:
    if len(text) > MAX_CHARACTERS:
        raise MoescopeError(f"the manifest is larger than {MAX_CHARACTERS >> 20} MiB; split it")
    budget = iter(range(_MAX_VALUES))

    def unshared(node: Any) -> Any:
        """Writes aliases out, so that changing one container changes no other."""
        if next(budget, None) is None:
            raise MoescopeError(f"the manifest expands to more than {_MAX_VALUES:,} values; split it")
        if isinstance(node, dict):
            return {key: unshared(value) for key, value in node.items()}
        return [unshared(value) for value in node] if isinstance(node, list) else node

    try:
        # LibYAML builds nested values by recursion in C, where too deep a file is a crash and not an error.
        steps = (
            isinstance(e, yaml.CollectionStartEvent) - isinstance(e, yaml.CollectionEndEvent)
            for e in yaml.parse(text, _Loader)
        )
        if any(depth > _MAX_DEPTH for depth in accumulate(steps)):
            raise MoescopeError(f"the manifest is nested more than {_MAX_DEPTH} deep")
        return [unshared(document) for document in yaml.load_all(text, _Loader) if document is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise MoescopeError(f"the manifest is not valid YAML: {' '.join(str(error).split())}") from None
