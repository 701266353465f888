"""Changes to the engine container's variables, each of which can be undone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from moescope.errors import MoescopeError
from moescope.exchange.folder import READ_GPUS
from moescope.exchange.users import AGENT_UID, ANYONE
from moescope.kube import paths
from moescope.kube.sidecar import Json, Options, variable

_MOVED = "BEFORE_MOESCOPE_"
# LeaderWorkerSet puts the first label on all its pods from the start. The second, which the pods of one engine share,
# may come after injection, but the kubelet reads it only when the container starts.
_SET_LABEL = "leaderworkerset.sigs.k8s.io/name"
_GROUP_LABEL = "leaderworkerset.sigs.k8s.io/group-key"


@dataclass(frozen=True)
class _List:
    """A variable that holds a list, the item that it must hold, and the annotation that repeats an image's value."""

    separator: str
    item: str
    annotation: str


_LISTS = {
    "PYTHONPATH": _List(":", paths.HOOK_SITE, "moescope.io/pythonpath"),
    "VLLM_PLUGINS": _List(",", "moescope", "moescope.io/vllm-plugins"),
    "SGLANG_PLUGINS": _List(",", "moescope", "moescope.io/sglang-plugins"),
}


def extend(engine: Json, metadata: Json, options: Options, grouped: bool) -> tuple[dict[str, str], list[str]]:
    """Points the engine at the hook. Returns how each variable was changed, for `restore`, and notes for the user."""
    env: list[Json] = engine["env"]
    annotations = metadata["annotations"]
    changes: dict[str, str] = {}
    notes: list[str] = []

    def add(name: str, value: str | Json) -> None:
        if not find(env, name):
            env.append(variable(name, value))
            changes[name] = "added"

    if find(env, "MOESCOPE_DIR"):
        raise MoescopeError("the engine's container sets MOESCOPE_DIR itself; remove that variable")
    add("MOESCOPE_DIR", paths.EXCHANGE)
    grouped = grouped or _SET_LABEL in metadata["labels"] or _GROUP_LABEL in metadata["labels"]
    name_field = f"metadata.labels['{_GROUP_LABEL}']" if grouped else "metadata.name"
    add("MOESCOPE_ENGINE", {"fieldRef": {"fieldPath": name_field}})
    add(AGENT_UID, ANYONE if options.user is None else str(options.user))
    if annotations.get("moescope.io/steering", str(options.steering).lower()) == "true":
        add("MOESCOPE_STEERING", "1")
    if options.gpu == "engine":
        add(READ_GPUS, "1")

    script = command_line(engine)
    for name, wanted in _LISTS.items():
        entry = find(env, name)
        if entry and entry.get("valueFrom"):
            # The value is known only on the node, so the kubelet does the joining.
            entry["name"] = _MOVED + name
            env.insert(env.index(entry) + 1, {"name": name, "value": _joined(f"$({_MOVED}{name})", wanted)})
            changes[name] = "moved"
        elif entry:
            value = entry.get("value") or ""
            if wanted.item not in value.split(wanted.separator):
                entry["value"] = _joined(value, wanted)
                changes[name] = "extended"
        elif wanted.annotation in annotations:
            add(name, _joined(annotations[wanted.annotation], wanted))
        elif name == "PYTHONPATH":
            # If envFrom has none, the reference stays as it is: a folder that does not exist, which Python skips.
            add(name, _joined("$(PYTHONPATH)" if engine.get("envFrom") else "", wanted))
            notes.append(f"PYTHONPATH is now set in the pod; if the image sets one, repeat it in {wanted.annotation}")
            notes.append(
                "if the image or envFrom sets VLLM_PLUGINS or SGLANG_PLUGINS, repeat it in the annotation "
                "moescope.io/vllm-plugins or moescope.io/sglang-plugins"
            )
        if f"{name}=" in script:
            notes.append(f"the engine's command sets {name}; the hook loads only if that keeps {wanted.item}")
    return changes, notes


def restore(engine: Json, changes: Mapping[str, str]) -> None:
    """Undoes `extend`, keeping what the user has added to the lists since."""
    env: list[Json] = engine.get("env") or []
    for name, change in changes.items():
        if not (entry := find(env, name)):
            continue
        if change == "extended":
            wanted = _LISTS[name]
            items = entry.get("value", "").split(wanted.separator)
            entry["value"] = wanted.separator.join(item for item in items if item != wanted.item)
        else:
            env.remove(entry)
        if change == "moved" and (original := find(env, _MOVED + name)):
            original["name"] = name


def command_line(container: Json) -> str:
    return " ".join(map(str, [*(container.get("command") or ()), *(container.get("args") or ())]))


def find(env: list[Json], name: str) -> Json | None:
    """The entry that takes effect, which is the last."""
    return next((entry for entry in reversed(env) if entry["name"] == name), None)


def _joined(value: str, wanted: _List) -> str:
    return f"{value}{wanted.separator}{wanted.item}" if value else wanted.item
