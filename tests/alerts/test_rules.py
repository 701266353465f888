import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import moescope.collectors
from alerts import check, routing
from alerts.__main__ import RULES, files
from moescope.collectors.metric import Metric
from moescope.health.rules.ranks import RANK_CONDITIONS
from moescope.health.verdict import CHECK_CONDITIONS, CONDITIONS
from moescope.settings.conditions import ConditionSettings
from tests.support.prometheus import program
from tests.support.rigs import ROOT

CASES = sorted((RULES.parent / "tests").glob("*.yaml"))
ALL = [rule for text in files().values() for rule in yaml.safe_load(text)["groups"][0]["rules"]]
ALERTS = {rule["alert"]: rule for rule in ALL if "alert" in rule}
RECORDED = {rule["record"] for rule in ALL if "record" in rule}


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_committed_rules_are_current():
    assert {path.name: path.read_text() for path in RULES.iterdir()} == files(), "run `python -m alerts`"


def test_promtool_accepts_the_rules_and_the_plain_configuration():
    promtool("check", "config", "--lint=all", "--lint-fatal", RULES.with_name("prometheus.yaml"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_promtool_cases(path):
    promtool("test", "rules", path)


def test_every_rule_has_a_case_that_fires_and_one_that_stays_quiet():
    outcomes = set()
    for path in CASES:
        for case in yaml.safe_load(path.read_text())["tests"]:
            outcomes |= {(test["alertname"], bool(test["exp_alerts"])) for test in case.get("alert_rule_test", ())}
            for test in case.get("promql_expr_test", ()):
                outcomes.add((re.match(r"[\w:]+", test["expr"])[0], bool(test["exp_samples"])))
    assert {(name, fires) for name in (*ALERTS, *RECORDED) for fires in (True, False)} - outcomes == set()


def test_every_condition_has_an_alert_of_its_severity():
    alerts = check.CONDITIONS | routing.CRITICAL | routing.OTHERS
    assert {name: alert.severity for name, alert in alerts.items()} == {
        name: severity for name, (severity, _) in (CHECK_CONDITIONS | CONDITIONS | RANK_CONDITIONS).items()
    }


def test_every_alert_has_a_runbook_with_a_command_and_a_line_in_the_manual():
    assert {path.stem for path in RULES.with_name("runbooks").iterdir()} == set(ALERTS)
    manual = (ROOT / "docs/reference/alerts.md").read_text()
    for name, rule in ALERTS.items():
        link = rule["annotations"]["runbook_url"]
        assert "```sh" in (ROOT / link).read_text(), name
        assert f"[{name}](../../{link})" in manual


def test_one_setting_moves_every_runbook_link(tmp_path):
    command = [sys.executable, "-m", "alerts", "--runbooks", "https://wiki.example/moe/", "--out", tmp_path / "rules"]
    subprocess.run(command, cwd=ROOT, check=True)
    links = re.findall(r"runbook_url: (.*)", "".join(path.read_text() for path in (tmp_path / "rules").iterdir()))
    assert sorted(links) == sorted(f"https://wiki.example/moe/{name}.md" for name in ALERTS)


def test_rules_dashboards_and_runbooks_use_only_declared_names():
    declared = set(RECORDED)
    for module in pkgutil.iter_modules(moescope.collectors.__path__, "moescope.collectors."):
        for metric in vars(importlib.import_module(module.name)).values():
            if isinstance(metric, Metric):
                parts = ("_bucket", "_sum", "_count") if metric.kind == "histogram" else ("",)
                declared |= {metric.name + part for part in parts}
    paths = [*RULES.iterdir(), *ROOT.glob("dashboards/json/*"), *RULES.with_name("runbooks").iterdir()]
    text = "".join(map(Path.read_text, paths))
    used = set(re.findall(r"\b(?:[a-z_]+:)?moe_[\w:]*\w", text.replace("\\n", " ")))
    assert len(used) > 50 and used - declared == set()
    assert set(re.findall(r'moe_threshold\{name="(\w+)"', text)) <= set(ConditionSettings.model_fields)


def fleet_case(tmp_path, minutes, series, expected):
    """Runs all the rules over these series. `expected` has the samples of each query at the end."""
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{minutes}m", "exp_samples": samples} for query, samples in expected.items()
        ],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"rule_files": [f"{RULES}/*.yaml"], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yaml")


def pod(name, checkpoint, timeline):
    """The series of a pod that is in one state each minute: absent, down, loading, cold, well, idle or collapsed."""
    agent = f'namespace="prod", pod="{name}", instance="{name}:9663"'
    engine = f'{agent}, model="m", engine="{name}"'
    busy = ("cold", "well", "collapsed")
    running = dict.fromkeys((*busy, "idle"), 1)

    def condition(name, severity, state):
        labels = f'{engine}, condition="{name}", severity="{severity}"'
        return f"moe_condition{{{labels}}}", dict.fromkeys(running, 0) | {state: 1}

    for series, values in (
        (f'up{{{agent}, job="moescope"}}', running | {"down": 0, "loading": 1}),
        (f'moe_model_info{{{engine}, checkpoint="{checkpoint}"}}', running),
        (f"moe_ranks{{{engine}}}", running),
        (f"moe_hook_up{{{engine}}}", running),
        (f'moe_router_entropy_nats{{{engine}, layer="0"}}', dict.fromkeys(busy, {"old": 3, "new": 2}[checkpoint])),
        condition("router_collapse", "critical", "collapsed"),
        condition("cache_misses", "warning", "cold"),
    ):
        yield series, " ".join(str(values.get(state, "stale")) for state in timeline)
    tokens = [1000 * sum(state in busy for state in timeline[: at + 1]) for at in range(len(timeline))]
    counted = (str(count) if state in running else "stale" for count, state in zip(tokens, timeline, strict=True))
    yield f"moe_phase_tokens_total{{{engine}}}", " ".join(counted)


EVER_FIRING = 'count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))'


def test_a_bad_checkpoint_on_200_pods_is_one_alert_with_their_share(tmp_path):
    series = []
    for number in range(250):
        well = 1 + number % 3 if number < 200 else 6
        timeline = ["well"] * well + ["collapsed"] * (6 - well)
        series += pod(f"p{number}", "new" if number < 200 else "old", timeline)
    share = [{"labels": '{namespace="prod", model="m"}', "value": 0.8}]
    once = [{"labels": '{alertname="MoeRouterCollapse"}', "value": 1}]
    fleet_case(tmp_path, 5, series, {EVER_FIRING: once, ALERTS["MoeRouterCollapse"]["expr"]: share})


def test_a_rolling_update_an_idle_engine_and_a_scale_down_raise_nothing(tmp_path):
    """At every moment some pod is unreachable and another has a cold cache, and the checkpoints' entropies differ."""
    series = [*pod("idle", "old", ["well"] * 3 + ["idle"] * 23)]
    series += pod("removed", "old", ["well"] * 5 + ["down"] + ["absent"] * 20)
    for start in range(0, 24, 2):
        series += pod(f"old{start}", "old", ["well"] * (start + 5) + ["down"] + ["absent"] * 20)
        states = ["down"] * 2 + ["loading"] * 2 + ["cold"] * 4 + ["well"] * 20
        series += pod(f"new{start}", "new", ["absent"] * start + states)
    seen = [
        {"labels": f'{{condition="{name}"}}', "value": 1} for name in ("agent_down", "hook_missing", "cache_misses")
    ]
    fleet_case(tmp_path, 25, series, {EVER_FIRING: [], "group by (condition) (instance:moe_condition:active)": seen})
