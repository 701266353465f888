"""The templates for Argo Rollouts and Flagger, filled in as those would."""

import re

import yaml

from tests.support.rigs import ROOT


def canary_queries(namespace, deployment, revision):
    argo, flagger = (
        yaml.safe_load((ROOT / f"alerts/canary/{name}.yaml").read_text())["spec"]
        for name in ("argo-rollouts", "flagger")
    )
    values = {"args.namespace": namespace, "args.revision": revision, "namespace": namespace, "target": deployment}
    queries = argo["metrics"][0]["provider"]["prometheus"]["query"], flagger["query"]
    return [re.sub(r"\{\{ ?([\w.]+) ?\}\}", lambda found: values[found[1]], query) for query in queries]
