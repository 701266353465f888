"""Writes the chart's values.schema.json, whose `settings` come from the agent's own: python -m helm.schema"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from moescope.settings.agent import Settings

PATH = Path(__file__).with_name("moescope") / "values.schema.json"
Schema = dict[str, Any]
# Injection and the chart's other values decide these.
_NOT_IN_VALUES = ("dir", "listen", "token", "token_file", "state_dir", "baseline")


def _record(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def _integer(minimum: int, maximum: int = 2**31 - 1) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def schema() -> Schema:
    settings = Settings.model_json_schema()
    agent = _record(**{name: field for name, field in settings["properties"].items() if name not in _NOT_IN_VALUES})
    flag, text, mapping = {"type": "boolean"}, {"type": "string"}, {"type": "object"}
    labels = {"type": "object", "additionalProperties": text}
    name = "[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
    optional_name, port, interval = _matching(f"{name}|"), _integer(1024, 65534), _matching("[1-9][0-9]*[sm]")
    alert_labels = labels | {"propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}}
    label_names = _list(_matching("[A-Za-z0-9][A-Za-z0-9_./-]*"))
    automatic = {"enum": ["auto", True, False]}
    volume = {"type": "object", "maxProperties": 1, "additionalProperties": mapping}
    size = _matching("[1-9][0-9]*[MG]i")
    variant = {"settings": {"$ref": "#/$defs/Settings"}, "baseline": text, "bias": text}
    values = _record(
        image=_record(
            repository=_matching(r"([A-Za-z0-9.-]+:[0-9]+/)?[A-Za-z0-9._/-]*"),
            tag={"type": ["string", "integer"], "pattern": "^[A-Za-z0-9_.@:-]*$"},
            digest=_matching("sha256:[0-9a-f]{64}|"),
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
        ),
        imagePullSecrets=_list(_record(name=_matching(name)) | {"required": ["name"]}),
        namespaces=_list(_matching(name)),
        **variant,
        variants={
            "type": "object",
            "propertyNames": {"pattern": "^[a-z0-9-]{1,63}$", "not": {"const": "default"}},
            "additionalProperties": _record(**variant),
        },
        steering=flag,
        token=_record(generate=flag, existingSecret=optional_name, key=_matching("[A-Za-z0-9_.-]+")),
        peers=flag,
        openshift=automatic,
        istio=automatic,
        gpu=_record(visibility={"enum": ["engine", "none", "env", "claim"]}),
        sidecar=_record(
            host=_matching(r"[0-9.]+|\[[0-9a-f:]+\]"),
            port=port,
            user=_integer(1) | {"type": ["integer", "null"]},
            cpu={"anyOf": [_matching(r"[1-9][0-9]+m|[1-9][0-9]*"), {"type": "number", "minimum": 0.01}]},
            # Below 200Mi the sidecar's first process would keep restarting the agent for its size.
            memory=_matching("([2-9][0-9]{2}|[1-9][0-9]{3,})Mi|[1-9][0-9]*Gi"),
            exchangeSize=size,
            stateVolume=volume,
            filesVolume=volume,
        ),
        webhook=_record(
            enabled=flag,
            replicas=_integer(1),
            port=port,
            provision=flag,
            priorityClassName=optional_name,
            disruptionBudget=flag,
            timeoutSeconds=_integer(1, 30),
            namespaceSelector=mapping,
            url=_matching("https://.+|"),
            existingSecret=optional_name,
            caBundle=text,
            annotations=labels,
            resources=mapping,
            nodeSelector=labels,
            tolerations=_list(mapping),
        ),
        prometheus=_record(
            operator=automatic,
            labels=labels,
            podLabels=_record(revision=label_names, team=label_names),
            interval=interval,
            sampleLimit=_integer(0),
            experts=_record(pods={"enum": ["all", "labelled", "none"]}, interval=interval, sampleLimit=_integer(0)),
            rules=_record(enabled=flag, disabled=_list(text), labels=alert_labels, runbookBase=_matching(r"\S*")),
        ),
        dashboards=_record(enabled=flag, namespace=optional_name, labels=mapping, annotations=labels),
        networkPolicy=_record(enabled=flag, keepOtherPortsOpen=flag, **{"from": _list(mapping)}),
        demo=_record(enabled=flag),
        # A parent chart passes these down.
        **{"global": mapping, "enabled": flag},
    )
    del settings["$defs"]["ControllerSettings"]["properties"]["bias_file"]
    del settings["$defs"]["CheckSettings"]["properties"]["api_key"]  # The settings become a ConfigMap.
    definitions = settings["$defs"] | {"Settings": agent}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **values, "$defs": definitions}


def rendered() -> str:
    return json.dumps(schema(), indent=2) + "\n"


if __name__ == "__main__":
    PATH.write_text(rendered())
