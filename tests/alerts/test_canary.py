"""The queries for Argo Rollouts and Flagger. Each must give exactly one number: an empty answer or NaN could pass."""

import subprocess

import pytest
import yaml

from alerts.__main__ import RULES
from tests.support.canary import canary_queries
from tests.support.prometheus import program

OLD = 'namespace="prod", model="m", revision="5d9c", pod="chat-primary-5d9c-aaaaa"'
NEW = 'namespace="prod", model="m", revision="7f4b", pod="chat-7f4b-bbbbb"'
STABLE = {f"moe_ranks{{{OLD}}}": "1x10", f"moe_check_loss{{{OLD}}}": "2x10", f"moe_ranks{{{NEW}}}": "_x3 1x7"}


def condition(pod, name, value, severity="warning"):
    return {f'moe_condition{{{pod}, condition="{name}", severity="{severity}"}}': f"_x3 {value}x7"}


@pytest.mark.parametrize(
    "series, result",
    [
        pytest.param({f"moe_check_loss{{{NEW}}}": "_x3 2.05x7"}, 0, id="as good"),
        pytest.param({f"moe_check_loss{{{NEW}}}": "_x3 2.3x7"}, 1, id="worse"),
        pytest.param(condition(NEW, "dead_experts", 1), 1, id="found by its agent"),
        pytest.param(condition(NEW, "model_suspect", 0), -1, id="checked with nothing to compare"),
        pytest.param({}, -1, id="not judged"),
        pytest.param(
            condition(OLD, "router_collapse", 1, "critical") | condition(NEW, "router_collapse", 0, "critical"),
            0,
            id="mends a broken revision",
        ),
    ],
)
def test_a_canary_passes_only_once_it_has_been_judged_well(tmp_path, series, result):
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in (STABLE | series).items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": "5m", "exp_samples": [{"labels": "{}", "value": result}]}
            for query in canary_queries("prod", "chat", "7f4b")
        ],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"rule_files": [f"{RULES}/rollout.yaml"], "tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "case.yaml"], check=True)
