"""Takes the agent's port out of Istio's mesh, where strict mutual TLS would refuse Prometheus."""

from __future__ import annotations

from collections.abc import Iterable

from moescope.kube.sidecar import Json, Options

PROXY = "istio-proxy"
# Outbound too, or a peer's proxy would speak TLS to a port that has no proxy.
_EXCLUSIONS = ("traffic.sidecar.istio.io/excludeInboundPorts", "traffic.sidecar.istio.io/excludeOutboundPorts")


def exclude_port(pod: Json, options: Options) -> tuple[dict[str, str], list[str]]:
    """Returns the port that was added to each annotation, for `restore`, and notes for the user."""
    annotations, port = pod["metadata"]["annotations"], str(options.port)
    added: dict[str, str] = {}
    if options.istio or (options.istio is None and _is_meshed(pod)):
        for name in _EXCLUSIONS:
            if port not in (ports := _ports(annotations.get(name, ""))):
                annotations[name], added[name] = ",".join([*ports, port]), port
    if added and _has_proxy(pod):
        return added, [f"Istio's proxy was added first and may still capture port {port}; add moescope before it"]
    return added, []


def restore(annotations: Json, added: Iterable[tuple[str, str]]) -> None:
    for name, port in added:
        if rest := [other for other in _ports(annotations.pop(name, "")) if other != port]:
            annotations[name] = ",".join(rest)


def _ports(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _is_meshed(pod: Json) -> bool:
    """As far as the pod shows. Its namespace may also ask for the proxy."""
    asked = pod["metadata"]["annotations"] | pod["metadata"]["labels"]
    return _has_proxy(pod) or asked.get("sidecar.istio.io/inject") == "true" or "istio.io/rev" in asked


def _has_proxy(pod: Json) -> bool:
    spec = pod["spec"]
    return any(container["name"] == PROXY for container in (*spec["containers"], *(spec.get("initContainers") or ())))
