"""The containers and volumes that injection adds. None of them may keep the engine from starting or serving."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from moescope.exchange.users import ANYONE, ENGINE_UID
from moescope.kube import paths
from moescope.kube.commands import LIMIT_VARIABLE

Json = dict[str, Any]

AGENT, PREPARE = "moescope", "moescope-hook"
VOLUMES = _EXCHANGE, _HOOK, _SETTINGS, _STATE, _SCRATCH, _FILES = tuple(
    f"moescope-{name}" for name in ("exchange", "hook", "settings", "state", "scratch", "files")
)
# A container's first process ignores a signal until it has a handler, which Python takes seconds to set up on a small
# share of a CPU. So a shell is first, and passes the signal on. The chart's own pods start in the same way.
STOPPABLE = ["sh", "-c", "trap 'kill $! 2>/dev/null; wait; exit 0' TERM INT; \"$@\" & wait $!", "sh"]


@dataclass(frozen=True)
class Options:
    """What the chart or the command line decides, for every pod alike."""

    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    config_map: str = "moescope-settings"
    token_secret: str = "moescope-token"
    token_key: str = "token"
    fallback: Json = field(default_factory=dict)  # the settings for a namespace without the ConfigMap
    steering: bool = False
    gpu: Literal["engine", "none", "env", "claim"] = "engine"
    peers_service: str | None = "moescope-peers"
    istio: bool | None = None  # None goes by what each pod shows
    state_volume: Json | None = None  # volume sources, as in {"persistentVolumeClaim": {...}}
    files_volume: Json | None = None
    scrape_annotations: bool = False
    host: str = "0.0.0.0"
    port: int = 9663
    user: int | None = 65532  # None leaves the choice to the cluster, as OpenShift demands
    cpu: str = "250m"
    memory: str = "384Mi"
    exchange_size: str = "256Mi"


def volumes(options: Options) -> list[Json]:
    # A full volume in memory fails a write; a full one on disk would get the pod evicted.
    sizes = {_EXCHANGE: options.exchange_size, _HOOK: "16Mi", _STATE: "32Mi", _SCRATCH: "4Mi"}
    found: dict[str, Json] = {
        name: {"emptyDir": {"medium": "Memory", "sizeLimit": size}} for name, size in sizes.items()
    }
    token = {"name": options.token_secret, "items": [{"key": options.token_key, "path": "token"}]}
    sources: list[Json] = [{"configMap": {"name": options.config_map}}, {"secret": token}]
    found[_SETTINGS] = {"projected": {"sources": [_optional(source) for source in sources]}}
    if options.state_volume:
        found[_STATE] = copy.deepcopy(options.state_volume)
    if options.files_volume:
        found[_FILES] = _optional(options.files_volume)
    return [{"name": name} | source for name, source in found.items()]


def _optional(source: Json) -> Json:
    """A pod would wait for a missing ConfigMap or Secret."""
    return {
        kind: named | ({"optional": True} if kind in ("configMap", "secret") else {}) for kind, named in source.items()
    }


def variable(name: str, value: str | Json) -> Json:
    return {"name": name, "value" if isinstance(value, str) else "valueFrom": value}


def engine_mounts() -> list[Json]:
    return [_mount(_EXCHANGE, paths.EXCHANGE), _mount(_HOOK, paths.HOOK, read_only=True)]


def containers(options: Options, pod: Json, engine: Json, variant: str, more_env: list[Json]) -> list[Json]:
    """The init step and the sidecar. Neither has a probe, because a sidecar's health counts as the pod's."""
    prepare = _container(PREPARE, options, pod, engine) | {
        # The shell exits 0 even if Python is killed or cannot start.
        "command": ["sh", "-c", f"python -m moescope.kube.prepare {paths.HOOK_SITE} || true"],
        "volumeMounts": [_mount(_HOOK, paths.HOOK)],
    }
    values: dict[str, str | Json] = {
        "MOESCOPE_DIR": paths.EXCHANGE,
        "MOESCOPE_LISTEN": f"{options.host}:{options.port}",
        "MOESCOPE_CONFIG": f"{paths.SCRATCH}/settings.yaml",
        "MOESCOPE_TOKEN_FILE": f"{paths.SETTINGS}/token",
        "MOESCOPE_STATE_DIR": paths.STATE,
        "MOESCOPE_KEEP_GOING": "1",
        ENGINE_UID: ANYONE,  # The image decides the engine's user, and no other container mounts the volume.
        "SIDECAR_VARIANT": variant,
        "SIDECAR_FALLBACK": json.dumps(options.fallback | {"auto": [], "controller": {"frozen": True}}, sort_keys=True),
        LIMIT_VARIABLE: {"resourceFieldRef": {"resource": "limits.memory"}},
        # NumPy would start a thread for each of the node's cores.
        "OMP_NUM_THREADS": "1",
    }
    if options.peers_service:
        values["SIDECAR_NAMESPACE"] = {"fieldRef": {"fieldPath": "metadata.namespace"}}
        values["MOESCOPE_PEERS"] = f"{options.peers_service}.$(SIDECAR_NAMESPACE).svc:{options.port}"
    if options.gpu == "env":
        values |= {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "utility"}
    agent: Json = _container(AGENT, options, pod, engine) | {
        "restartPolicy": "Always",
        "command": [*STOPPABLE, "python", "-m", "moescope.kube.supervisor"],
        "env": [*(variable(name, value) for name, value in values.items()), *more_env],
        "ports": [{"name": AGENT, "containerPort": options.port}],
        "volumeMounts": [
            _mount(_EXCHANGE, paths.EXCHANGE),
            _mount(_STATE, paths.STATE),
            _mount(_SCRATCH, paths.SCRATCH),
            _mount(_SETTINGS, paths.SETTINGS, read_only=True),
            *([_mount(_FILES, paths.FILES, read_only=True)] if options.files_volume else ()),
        ],
    }
    if options.gpu == "claim" and (claims := (engine.get("resources") or {}).get("claims")):
        agent.setdefault("resources", {})["claims"] = [dict(claim) for claim in claims]
    return [prepare, agent]


def _container(name: str, options: Options, pod: Json, engine: Json) -> Json:
    security: Json = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    # Pod Security `restricted` demands a profile, and OpenShift's `anyuid` forbids one. The pod shows which applies.
    if any("seccompProfile" in (part.get("securityContext") or {}) for part in (pod["spec"], engine)):
        security["seccompProfile"] = {"type": "RuntimeDefault"}
    if options.user is not None:
        security |= {"runAsUser": options.user, "runAsGroup": options.user}
    # Inheriting root from the pod while demanding a non-root user would stop the pod from starting.
    if security.get("runAsUser", (pod["spec"].get("securityContext") or {}).get("runAsUser")) != 0:
        security["runAsNonRoot"] = True
    container = {"name": name, "image": options.image, "imagePullPolicy": options.pull_policy}
    # Requests on top of a pod-level budget could exceed it, which makes the pod invalid.
    if pod["spec"].get("resources"):
        return container | {"securityContext": security}
    resources = {kind: {"cpu": options.cpu, "memory": options.memory} for kind in ("requests", "limits")}
    return container | {"securityContext": security, "resources": resources}


def _mount(name: str, path: str, read_only: bool = False) -> Json:
    return {"name": name, "mountPath": path} | ({"readOnly": True} if read_only else {})
