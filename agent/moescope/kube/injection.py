"""Adds moescope to a pod or a pod template, and takes it out again. The webhook and `moescope inject` share this."""

from __future__ import annotations

import copy
import json
import re
from dataclasses import replace
from pathlib import PurePosixPath

from moescope.errors import MoescopeError
from moescope.kube import api_key, environment, istio, sidecar
from moescope.kube.engine import find_engine
from moescope.kube.sidecar import Json, Options

LABEL = "moescope.io/inject"
# Holds what `remove` needs to know. Prometheus tells injected pods from the others by it.
RECORD = "moescope.io/injected"
# The peers' Service selects this, since a pod with only the first label may have no agent.
_PEER = "moescope.io/peer"
_VERSION = 1
_OURS = (sidecar.AGENT, sidecar.PREPARE)


def is_injected(pod: Json) -> bool:
    return RECORD in ((pod.get("metadata") or {}).get("annotations") or {})


def label(pod: Json) -> object:
    return ((pod.get("metadata") or {}).get("labels") or {}).get(LABEL)


def inject(original: Json, options: Options, grouped: bool = False) -> tuple[Json, list[str]]:
    """An injected copy and notes for the user. Raises rather than make a pod that might not start.

    `grouped` is for a template of a LeaderWorkerSet, which does not yet have the labels that would show it.
    """
    pod = remove(original)
    spec = pod["spec"]
    metadata = pod["metadata"] = pod.get("metadata") or {}
    labels = metadata["labels"] = metadata.get("labels") or {}
    annotations = metadata["annotations"] = metadata.get("annotations") or {}
    engine = find_engine(spec, annotations)
    options = replace(options, port=_port(spec, annotations.get("moescope.io/port"), options.port))
    _check_room(spec, engine, options.port)

    engine["env"] = engine.get("env") or []
    changes, notes = environment.extend(engine, metadata, options, grouped)
    variant = annotations.get("moescope.io/variant", "default")
    if not re.fullmatch(r"[a-z0-9-]{1,63}", variant):
        raise MoescopeError(f"the annotation moescope.io/variant is {variant!r}; name one of the chart's variants")
    key, key_notes = api_key.for_sidecar(engine, annotations)
    excluded, mesh_notes = istio.exclude_port(pod, options)
    notes += key_notes + mesh_notes
    # Ours come first, so that the agent answers while an init container of the pod downloads the model.
    spec["initContainers"] = [
        *sidecar.containers(options, pod, engine, variant, key),
        *(spec.get("initContainers") or ()),
    ]
    _append(spec, "volumes", sidecar.volumes(options))
    _append(engine, "volumeMounts", sidecar.engine_mounts())

    present = [secret["name"] for secret in spec.get("imagePullSecrets") or ()]
    secrets = [name for name in options.pull_secrets if name not in present]
    if secrets and not present:
        notes.append("a manifest with pull secrets inherits none from its service account; list those too")
    _append(spec, "imagePullSecrets", [{"name": name} for name in secrets])

    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(options.port), "prometheus.io/path": "/metrics"}
    if not options.scrape_annotations:
        scrape = {}
    elif any(key in annotations for key in scrape):
        scrape = {}
        notes.append(f"the pod's own prometheus.io annotations are kept; give Prometheus a job for port {options.port}")
    added = [name for name in ((LABEL, _PEER) if options.peers_service else (LABEL,)) if name not in labels]
    record = {
        "version": _VERSION,
        "container": engine["name"],
        "env": changes,
        "pullSecrets": secrets,
        "annotations": list(scrape),
        "istio": excluded,
        "labels": added,
    }
    labels |= dict.fromkeys(added, "true")
    annotations |= scrape | {RECORD: json.dumps(record, separators=(",", ":"))}
    return pod, notes


def remove(original: Json) -> Json:
    """A copy without what `inject` added."""
    pod = copy.deepcopy(original)
    if not is_injected(pod):
        return pod
    metadata, spec = pod["metadata"], pod["spec"]
    record = _record(metadata["annotations"][RECORD])
    for container in spec["containers"]:
        if container["name"] == record["container"]:
            environment.restore(container, record["env"])
            _drop(container, "env", ())
        _drop(container, "volumeMounts", sidecar.VOLUMES)
    _drop(spec, "initContainers", _OURS)
    _drop(spec, "volumes", sidecar.VOLUMES)
    _drop(spec, "imagePullSecrets", tuple(record["pullSecrets"]))
    istio.restore(metadata["annotations"], record.get("istio", {}).items())
    for key, ours in (("annotations", [RECORD, *record["annotations"]]), ("labels", record["labels"])):
        metadata[key] = {name: value for name, value in (metadata.get(key) or {}).items() if name not in ours}
        if not metadata[key]:
            del metadata[key]
    if not metadata:
        del pod["metadata"]
    return pod


def _record(text: str) -> Json:
    try:
        record: Json = json.loads(text)
        if record["version"] == _VERSION:
            return record
    except (ValueError, TypeError, KeyError):
        pass
    raise MoescopeError(f"the annotation {RECORD} was edited or is from a newer moescope; start from the original")


def _port(spec: Json, text: str | None, default: int) -> int:
    if text is None:
        if spec.get("hostNetwork"):
            # There a port is the node's, and a second pod that claimed it could not be scheduled.
            raise MoescopeError("with hostNetwork, set the annotation moescope.io/port to a port free on the node")
        return default
    if not (re.fullmatch(r"[0-9]{4,5}", str(text)) and 1024 <= int(text) <= 65535):
        raise MoescopeError(f"the annotation moescope.io/port is {text!r}; use a port from 1024 to 65535")
    return int(text)


def _check_room(spec: Json, engine: Json, port: int) -> None:
    containers = [*spec["containers"], *(spec.get("initContainers") or ())]
    names = [c["name"] for c in containers if c["name"] in _OURS]
    names += [volume["name"] for volume in spec.get("volumes") or () if volume["name"] in sidecar.VOLUMES]
    if names:
        raise MoescopeError(f"the pod already has a container or volume named {names[0]}; rename it")
    if any(declared.get("containerPort") == port for c in containers for declared in c.get("ports") or ()):
        raise MoescopeError(f"the pod already uses port {port}; choose another in the annotation moescope.io/port")
    for theirs in engine.get("volumeMounts") or ():
        for ours in sidecar.engine_mounts():
            mine, other = PurePosixPath(ours["mountPath"]), PurePosixPath(theirs["mountPath"])
            # A runtime cannot create a mount point inside a read-only mount.
            if other.is_relative_to(mine) or (theirs.get("readOnly") and mine.is_relative_to(other)):
                raise MoescopeError(f"the engine's mount at {other} is in the way of {mine}; move it")


def _append(parent: Json, key: str, items: list[Json]) -> None:
    if items:
        parent[key] = [*(parent.get(key) or ()), *items]


def _drop(parent: Json, key: str, names: tuple[str, ...]) -> None:
    parent[key] = [item for item in parent.get(key) or () if item["name"] not in names]
    if not parent[key]:
        del parent[key]
