"""Injection into a file of manifests, read and written as kubectl understands YAML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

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
_KSERVE_KINDS = ("ServingRuntime", "ClusterServingRuntime", "InferenceService", "LLMInferenceService")
_USE_WEBHOOK = f'use the chart\'s webhook, and put the label {injection.LABEL}: "true" on'


class _Template(NamedTuple):
    """A pod or pod template in a manifest."""

    pod: Json
    owner: str
    grouped: bool = False
    refusal: str | None = None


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
    templates = [found for document in documents for found in _templates(document, _Template({}, "the manifest"))]
    if not templates:
        raise MoescopeError("the manifest has no pod or pod template; pass a Deployment, StatefulSet, Pod or the like")
    notes: list[str] = []
    for pod, owner, grouped, refusal in _chosen(templates) if options else templates:
        try:
            if options and refusal:
                raise MoescopeError(refusal)
            changed, said = injection.inject(pod, options, grouped) if options else (injection.remove(pod), [])
        except MoescopeError as error:
            raise MoescopeError(f"{owner}: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise MoescopeError(f"{owner} is not a valid pod ({error!r}); check it with kubectl --dry-run") from None
        pod.clear()
        pod.update(changed)
        notes += [f"{owner}: {note}" for note in said]
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20), notes


def _chosen(templates: list[_Template]) -> list[_Template]:
    labelled, unlabelled = (
        [each for each in templates if injection.label(each.pod) == value] for value in ("true", None)
    )
    if halves := {each.owner for each in labelled if each.grouped} & {each.owner for each in unlabelled}:
        both = f'label both templates {injection.LABEL}: "true", or one "false" if it runs no rank'
        raise MoescopeError(f"{min(halves)}: a group's pods are one engine; {both}")
    if not labelled and not unlabelled:
        raise MoescopeError(f'every pod template opts out; set its label {injection.LABEL} to "true", in quotes')
    return labelled or unlabelled


def _templates(node: Any, around: _Template) -> Iterator[_Template]:
    """Whatever has spec.containers, at any depth, which covers lists and custom resources such as LeaderWorkerSet."""
    if isinstance(node, dict):
        metadata, spec = node.get("metadata"), node.get("spec")
        has_containers = isinstance(spec, dict) and isinstance(spec.get("containers"), list)
        if "kind" in node and isinstance(metadata, dict):
            owner = f"{node['kind']}/{metadata.get('name', '')}"
            around = _Template({}, owner, refusal=_refusal(node, has_containers))
        if has_containers or (around.refusal and node.get("kind") in _KSERVE_KINDS):
            if not isinstance(metadata or {}, dict) or not isinstance((metadata or {}).get("labels") or {}, dict):
                raise MoescopeError(f"{around.owner} has invalid metadata; check it with kubectl --dry-run")
            yield around._replace(pod=node)
            return
        around = around._replace(grouped=around.grouped or "leaderWorkerTemplate" in node)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _templates(child, around)


def _refusal(resource: Json, has_containers: bool) -> str | None:
    """Why this type would drop or reject what injection adds, and what to do instead."""
    group = str(resource.get("apiVersion")).partition("/")[0]
    if resource["kind"] in _KSERVE_KINDS:
        return f"KServe builds these pods itself; {_USE_WEBHOOK} the InferenceService (spec.predictor.labels)"
    if group == "serving.knative.dev":
        return f"Knative does not pass on a native sidecar; {_USE_WEBHOOK} its template (spec.template.metadata.labels)"
    if has_containers and resource["kind"] != "Pod":
        return f"this type has containers but is not a pod; {_USE_WEBHOOK} the pods that it makes"
    return None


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
