import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest

from dashboards.fleet import LEVELS
from tests.support.agent import eventually, matrix
from tests.support.deployment import DAMAGED_LAYER, EXPERTS, LAYERS, MODEL, SILENT_EXPERT, deployment
from tests.support.prometheus import program
from tests.support.rigs import ROOT, in_rig

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("dashboards/json/*"))}


@pytest.fixture(scope="module")
def grafanas(tmp_path_factory):
    with deployment(tmp_path_factory.mktemp("deployment")) as running:
        yield running


@pytest.mark.parametrize("labels", ["pods", "hosts"])
@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_returns_data(grafanas, labels, name):
    grafana, dashboard = grafanas[labels], DASHBOARDS[name]
    waiting = {
        (panel["title"], target["refId"]): target
        for panel in dashboard["panels"]
        for target in panel.get("targets", ())
    } | {("annotation", query["name"]): query for query in dashboard["annotations"]["list"]}

    def all_answered():
        values = grafana.variables(dashboard)
        for key, target in list(waiting.items()):
            latest = [float(each.get("value", each.get("values", [0])[-1])[1]) for each in grafana.run(target, values)]
            if latest and all(map(math.isfinite, latest)):
                del waiting[key]
        assert not list(waiting)
        return True

    eventually(all_answered)


@pytest.mark.parametrize("labels", ["pods", "hosts"])
def test_the_rules_add_up_an_engine_that_spans_two_agents(grafanas, labels):
    grafana = grafanas[labels]
    # Both ranks route as the whole engine does, whose agent has judged it alone.
    ((engine, summed),) = grafana.query("last_over_time(engine:moe_balancedness:rate5m[1h])")
    ((_, alone),) = grafana.query("last_over_time(moe_balancedness[1h])")
    assert engine["engine"] == "wide" and summed == pytest.approx(alone)
    rules = [rule for group in grafana.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}


@pytest.fixture(scope="module")
def shown(grafanas):
    """What Grafana's own code makes of the answers: {"panels": {title: [{field: values}]}, "events": [...]}"""
    command = in_rig("grafana", program("node"), Path(__file__).with_name("grafana.cjs"))
    grafana, panels = grafanas["pods"], {}
    for dashboard in DASHBOARDS.values():
        values = grafana.variables(dashboard)
        for panel in dashboard["panels"]:
            if panel["type"] in ("heatmap", "table", "barchart"):
                # Prometheus promises no order, so they come in the one that a careless panel would keep.
                answers = [sorted(grafana.run(target, values), key=str) for target in panel["targets"]]
                panels[panel["title"]] = {"panel": panel, "answers": answers}
    (query,) = dashboard["annotations"]["list"]
    given = {"panels": panels, "annotation": {"query": query, "answer": grafana.run(query, values)}}
    result = json.loads(
        subprocess.run(command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True).stdout
    )
    return result | {
        "panels": {title: list(map(dict, frames)) for title, frames in result["panels"].items()},
        "given": panels,
    }


def test_layer_by_expert_comes_out_in_numeric_order(shown):
    (frame,) = shown["panels"]["Layer x expert"]
    experts, *layers = frame
    assert frame[experts] == list(range(EXPERTS)) and layers == [str(layer) for layer in range(LAYERS)]
    (answer,) = shown["given"]["Layer x expert"]["answers"]
    expected = matrix((each["metric"], float(each["value"][1]) * 1e6) for each in answer) / 1e6
    cells = np.array([frame[layer] for layer in layers])
    assert cells == pytest.approx(expected, abs=1e-5) and cells.mean(axis=1) == pytest.approx(1)
    assert cells.mean(axis=0).argmin() == SILENT_EXPERT


def test_expert_by_time_comes_out_in_numeric_order(shown):
    (frame,) = shown["panels"]["Expert x time, layer $layer"]
    assert list(frame) == ["Time", *map(str, range(EXPERTS))]


def test_the_miss_curve_comes_out_in_numeric_order(shown):
    (frame,) = shown["panels"]["Predicted misses by size"]
    assert frame["size"] == list(range(1, EXPERTS + 1)) and len(frame) == 2


def test_the_tables_name_the_unwell_pod(shown):
    (pods,), (conditions,) = (shown["panels"][title] for title in ("Pods", "Conditions that hold"))
    assert list(pods)[:7] == ["Model", "Namespace", "Pod", "Instance", "Checkpoint", "Health", "Tokens/s"]
    assert sorted(pods["Pod"]) == ["a", "a", "b"] and set(pods["Model"]) == {MODEL}  # Pod a has two checkpoints.
    assert pods["Health"][pods["Pod"].index("b")] == LEVELS["warning"] and None not in pods["ELBI"]
    assert (MODEL, "b", "overflow", "warning", 1) in zip(*conditions.values(), strict=True)


def test_the_check_row_names_the_broken_replica_and_its_layer(shown):
    (verdicts,), (errors,), (blamed,) = map(shown["panels"].get, ("Verdict by replica", "Error by layer", "Blamed"))
    assert (verdicts["Pod"], verdicts["Replica"], verdicts["Verdict"]) == (["a"], ["0"], ["broken"])
    assert errors["layer"] == list(range(LAYERS))
    assert np.flatnonzero(errors["Error by layer"])[0] == DAMAGED_LAYER + 1
    assert (blamed["Layer"], blamed["Ranks"]) == ([str(DAMAGED_LAYER)], ["0"])
    (pods,) = shown["panels"]["Pods"]
    assert pods["Health"].count(LEVELS["critical"]) == 1


def test_an_action_becomes_one_annotation(shown):
    assert [(event["title"], event["text"]) for event in shown["events"]] == [("tau applied", f"{MODEL} on a")]
