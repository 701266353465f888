"""Finds the engine among a pod's containers."""

from __future__ import annotations

from moescope.errors import MoescopeError
from moescope.kube import istio
from moescope.kube.sidecar import Json

_ANNOTATION = "moescope.io/container"
_DEFAULT = "kubectl.kubernetes.io/default-container"
# What Istio, Linkerd and Knative add to a pod.
_PROXIES = (istio.PROXY, "linkerd-proxy", "queue-proxy")
_KSERVE = "kserve-container"


def find_engine(spec: Json, annotations: Json) -> Json:
    """The container that the annotation names, or else the only one that can be the engine. It does not guess."""
    containers: dict[str, Json] = {container["name"]: container for container in spec["containers"]}
    own = [name for name in containers if name not in _PROXIES]
    if _ANNOTATION in annotations:
        clues = [[annotations[_ANNOTATION]]]
    else:
        # Istio writes the first container's name there, which among several says nothing.
        default = [] if istio.PROXY in containers else [annotations.get(_DEFAULT)]
        clues = [own, [name for name in own if _has_gpus(containers[name])], [_KSERVE], default]
    for names in clues:
        if len(names) == 1 and names[0] in containers:
            return containers[names[0]]
    raise MoescopeError(f"set the pod annotation {_ANNOTATION} to the engine's container, one of: {', '.join(own)}")


def _has_gpus(container: Json) -> bool:
    resources = container.get("resources") or {}
    limits = resources.get("limits") or {}
    return bool(resources.get("claims")) or any(
        name.startswith("nvidia.com/") and str(limits[name]) != "0" for name in limits
    )
