import json
import re
import subprocess
import warnings
from itertools import product
from pathlib import Path

import pytest
import yaml

from moescope.api.state import STATES
from tests.support.prometheus import program
from tests.support.rigs import RIGS, in_rig

with warnings.catch_warnings(action="ignore"):  # The SDK prefers a schema that only Grafana 12 and later read.
    from dashboards.__main__ import JSON, files

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(JSON.iterdir())}
PANELS = [panel for dashboard in DASHBOARDS.values() for panel in dashboard["panels"] if panel["type"] != "row"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_committed_json_is_current():
    assert {path.name: path.read_text() for path in JSON.iterdir()} == files(), "run `python -m dashboards`"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dashboard_has_its_variables_and_its_panels_do_not_overlap(name):
    dashboard = DASHBOARDS[name]
    assert {"datasource", "model", "pod"} <= {variable["name"] for variable in dashboard["templating"]["list"]}
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    places = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [
        cell for at in places for cell in product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) == 23


def test_every_panel_has_a_unit_a_description_and_the_chosen_data_source_and_pods():
    for panel in PANELS:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert {part["datasource"]["uid"] for part in (panel, *panel["targets"])} == {"${datasource}"}
        assert all('pod=~"$pod"' in target["expr"] for target in panel["targets"]), panel["title"]


def test_heatmaps_show_zeros_and_allow_for_the_slower_scrape():
    heatmaps = [panel for panel in PANELS if panel["type"] == "heatmap"]
    assert [(panel["options"]["filterValues"], panel["targets"][0]["interval"]) for panel in heatmaps] == [
        ({"le": -1}, "1m")
    ] * 2


def test_only_a_healthy_pod_is_green_and_each_status_has_its_word(tmp_path):
    panel = next(panel for panel in PANELS if panel["title"] == "Pods")
    (words,) = panel["fieldConfig"]["overrides"][0]["properties"][0]["value"]
    pods = {shown["text"].replace(" ", "_"): int(level) for level, shown in words["options"].items()}
    assert sorted(pods, key=pods.get, reverse=True) == list(STATES)
    assert [shown["text"] for shown in words["options"].values() if shown["color"] == "green"] == ["healthy"]
    series = {f'moe_model_info{{pod="{pod}"}}': 1 for pod in pods}
    series |= {f'moe_engine_status{{pod="{pod}", status="{pod}"}}': 1 for pod in pods}
    health = panel["targets"][0]["expr"]
    levels = [{"labels": f'{{pod="{pod}"}}', "value": level} for pod, level in pods.items()]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": str(value)} for name, value in series.items()],
        "promql_expr_test": [{"expr": re.sub(r"\$\w+", ".*", health), "eval_time": "0m", "exp_samples": levels}],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "case.yaml"], check=True)


def test_panel_options_fit_grafanas_own_types(tmp_path):
    command = in_rig("grafana", program("node"), "node_modules/typescript/bin/tsc")
    types = RIGS / "grafana/node_modules/@grafana/schema/dist/types/raw/composable"
    lines = [
        # JSON has strings for enums, and Grafana fills in what is left out.
        "type Json<T> = T extends string ? `${T}` : T extends (infer E)[] ? Json<E>[]"
        " : T extends object ? { [K in keyof T]?: Json<T[K]> } : T;"
    ]
    for at, panel in enumerate(PANELS):
        options = f'import("{types / panel["type"]}/panelcfg/x/types.gen").Options'
        # The SDK gives a table the `footer` of Grafana 12 and before.
        given = {name: value for name, value in panel["options"].items() if name != "footer"}
        lines.append(f"const panel{at}: Json<{options}> = {json.dumps(given)};")
    (tmp_path / "panels.ts").write_text("\n".join(lines))
    flags = [
        "--noEmit",
        "--strict",
        "--skipLibCheck",
        "--lib",
        "es2020",
        "--typeRoots",
        tmp_path,
        tmp_path / "panels.ts",
    ]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.rig
@pytest.mark.parametrize(
    "engine, source", [("vllm", "v1/metrics/loggers.py"), ("sglang", "srt/observability/metrics_collector.py")]
)
def test_the_engines_declare_the_metrics_that_are_used(engine, source):
    in_rig(engine)
    text = "".join(path.read_text() for path in (*JSON.iterdir(), *JSON.parents[1].glob("alerts/rules/*")))
    used = {name.removesuffix("_bucket") for name in re.findall(rf"{engine}:\w+", text)}
    declared = next((RIGS / engine).glob(f"venv/lib/*/site-packages/{engine}/{source}")).read_text()
    assert len(used) == 3 and all(f'name="{name}"' in declared for name in used)


def test_layer_by_expert_has_numeric_axes_in_the_oldest_grafana():
    steps = next(panel for panel in PANELS if panel["title"] == "Layer x expert")["transformations"]
    layers, experts = zip(*product(("10", "2"), ("10", "1", "2")), strict=True)
    given = {"steps": steps, "table": {"layer": layers, "expert": experts, "Value": [1, 2, 3, 4, 5, 6]}}
    command = in_rig("grafana", program("node"), Path(__file__).with_name("matrix.cjs"), "oldest-grafana-data")
    assert json.loads(subprocess.check_output(command, input=json.dumps(given), text=True)) == [
        ["expert\\layer", "number", [1, 2, 10]],
        ["2", "number", [5, 6, 4]],
        ["10", "number", [2, 3, 1]],
    ]
