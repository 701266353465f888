import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from moescope.cli.rebalance.plan import app
from moescope.errors import MoescopeError
from moescope.exchange.placement import order_path, read_order
from moescope.exchange.reports import BalancerReport
from moescope.exchange.writer import RankWriter
from moescope.routing.placement import Placement
from moescope.routing.steps import Steps
from tests.support.agent import eventually, free_port, identity, random_steps, running_agent
from tests.support.planners import RIGS, changing_loads
from tests.support.prometheus import program, prometheus

BEFORE, AFTER = (load.astype(int) for load in changing_loads(layers=3, experts=32, kept=0.5))
FILES = {"sglang": "plan.json", "vllm": "plan.npz", "trtllm": "plan.yaml"}


@pytest.fixture(autouse=True)
def _loads(tmp_path, monkeypatch):
    """Layers 2 to 4 of a model with 6 are routed."""
    monkeypatch.chdir(tmp_path)
    for name, load in (("before.json", BEFORE), ("after.json", AFTER)):
        (tmp_path / name).write_text(json.dumps({"logical_count": np.pad(load, ((2, 1), (0, 0))).tolist()}))


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def figures(*arguments):
    return json.loads(run(*arguments, "--json"))


def write_all():
    for engine, name in FILES.items():
        run("before.json", "--devices", 4, "--slots", 40, "--format", engine, "-o", name)


def test_the_three_formats_hold_one_plan_by_the_models_own_layer_numbers(tmp_path):
    write_all()
    (key, rows), *others = json.loads((tmp_path / "plan.json").read_text()).items()
    assert (key, others, len(rows)) == ("physical_to_logical_map", [], 6)
    assert rows[0] == rows[1] == rows[5] == [*range(32), *range(8)]
    load = Placement(np.array(rows[2:5]), 4).device_load(BEFORE)
    assert load.mean() / load.max(axis=1).mean() > 0.99
    with np.load("plan.npz") as arrays:
        found = {name: values.tolist() for name, values in arrays.items()}
    assert found == {"phys2log": rows[2:5], "layer_ids": [2, 3, 4], "world_size": 4}
    assert yaml.safe_load((tmp_path / "plan.yaml").read_text()) == {
        "num_slots": 40,
        "layer_updates_per_iter": 0,
        "initial_global_assignments": {2: rows[2], 3: rows[3], 4: rows[4]},
    }


@pytest.mark.parametrize("name", FILES.values())
def test_any_format_serves_as_the_current_plan(name):
    write_all()
    same = figures("before.json", "--devices", 4, "--current", name)
    assert (same["moves"], same["slots"], same["worthwhile"]) == (0, 40, False)
    revised, fresh = (figures("after.json", "--devices", 4, "--current", name, *more) for more in ([], ["--fresh"]))
    assert revised["worthwhile"]
    assert revised["before"] == fresh["before"] < 0.9 < 0.98 < revised["after"]
    assert revised["moves"] < fresh["moves"] / 3


def save_ascend(table):
    """The ids are wrong on purpose: the engine goes by the order."""
    layers = [{"layer_id": 9, "device_list": [{"device_expert": held} for held in layer]} for layer in table.tolist()]
    Path("other").write_text(json.dumps({"moe_layer_count": len(table), "layer_list": layers}, indent=4))


def save_array(array):
    with Path("other").open("wb") as file:
        np.save(file, array)


def save_mask(table):
    save_array(np.eye(32, dtype=np.int32)[table].sum(axis=2).swapaxes(0, 1))


@pytest.mark.parametrize("save", [save_ascend, save_mask, lambda table: save_array(table.reshape(len(table), -1))])
def test_other_engines_placements_serve_as_the_current_plan_for_the_routed_layers(save):
    write_all()
    with np.load("plan.npz") as arrays:
        table = arrays["phys2log"].reshape(3, 4, 10)
    save(table)
    found, expected = (figures("after.json", "--devices", 4, "--current", name) for name in ("other", "plan.npz"))
    assert (found["before"], found["slots"]) == (pytest.approx(expected["before"]), 40)
    save(table[:2])
    with pytest.raises(MoescopeError, match="places 2 routed layers, and the load has 3"):
        run("after.json", "--devices", 4, "--current", "other")


def test_a_mask_may_give_some_gpus_more_experts_than_others_but_holds_only_ones():
    mask = np.zeros((2, 3, 32), bool)
    mask[0, :, :18] = mask[1, :, 16:] = True
    save_array(mask)
    first = BEFORE[:, :16].sum(axis=1) + BEFORE[:, 16:18].sum(axis=1) / 2
    peak = np.maximum(first, BEFORE.sum(axis=1) - first).sum()
    assert figures("before.json", "--current", "other")["before"] == pytest.approx(BEFORE.sum() / 2 / peak)
    save_array(mask * 2)
    with pytest.raises(MoescopeError, match="mask of 0 and 1"):
        run("before.json", "--current", "other")


@pytest.mark.parametrize("name", ["placement-ascend.json", "placement-mask.npy"])
def test_placements_that_people_have_brought(test_data, name):
    found = figures(test_data / "faults" / "placement-load.json", "--current", test_data / "faults" / name)
    assert (found["devices"], round(found["before"], 3)) == (2, 0.895)


def test_before_is_the_starting_order_of_the_engine_but_gains_have_one_reference():
    plain = figures("before.json", "--devices", 4)
    sglang, trtllm = (
        figures("before.json", "--devices", 4, "--slots", 40, "--format", f) for f in ("sglang", "trtllm")
    )
    assert len({plain["before"], sglang["before"], trtllm["before"]}) == 3
    assert plain["before"] == plain["reference"] == sglang["reference"] == trtllm["reference"]
    assert sglang["gain"] - plain["gain"] == pytest.approx(sglang["after"] - plain["after"])
    output = run("before.json", "--devices", 4, "--slots", 40, "-o", "plan.yaml")
    assert "against the starting order of TensorRT-LLM" in output
    assert f"no spare slots ({plain['before']:.3f})" in output


def test_it_prints_the_gain_the_copies_and_how_to_load_the_file():
    output = run("before.json", "--devices", 4, "--slots", 40, "-o", "my [plan].json")
    found = figures("before.json", "--devices", 4, "--slots", 40)
    assert f"{found['before']:.3f} -> {found['after']:.3f}" in output
    assert f"{found['moves']} experts" in output
    assert "Worth applying" in output
    assert "--init-expert-location 'my [plan].json' --ep-num-redundant-experts 8" in output
    assert "Not worth it" in run("before.json", "--devices", 4, "--current", "my [plan].json")


def test_layers_that_the_load_leaves_out_can_be_named(tmp_path):
    (tmp_path / "bare.json").write_text(json.dumps(BEFORE.tolist()))
    write_all()
    run("bare.json", "--devices", 4, "--slots", 40, "--dense-layers", 2, "--model-layers", 6, "-o", "named.json")
    assert (tmp_path / "named.json").read_text() == (tmp_path / "plan.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("before.json", "give --devices"),
        ("before.json --devices 4 -o plan.txt", "give --format"),
        ("before.json --devices 4 -o before.json", "overwrite"),
        ("before.json --devices 4 -o missing/plan.json", "No such file"),
        ("before.json --devices 4 --prometheus x", "one source"),
        ("before.json --devices 4 --label a=b", "needs --prometheus"),
        ("before.json --devices 4 --dense-layers -1", "from 0 to"),
        ("before.json --devices 4 --model-layers 4", "from 5 to"),
        ("before.json --devices 8 --current plan.npz", "for 4 devices, not 8"),
        ("before.json --devices 0 --current plan.json", "not for 0 devices"),
        ("before.json --current plan.npz --dense-layers 1", "lacks layer 5"),
        ("before.json --devices 4 --current after.json", "a load, not a plan.*SGLang derives a placement"),
        ("before.json ./before.json --devices 4", "given twice"),
        ("before.json --devices 4 --test before.json", "given twice"),
        ("before.json --devices 4 --test after.json -o after.json", "overwrite"),
        ("before.json --devices 4 --step-tokens 0", "--step-tokens must be from 1"),
        ("before.json --devices 4 --experts 16", "32 experts, not the 16"),
        ("--devices 4 --step-tokens 64", "only to files"),
        ("before.json --devices 4 --current missing.json", "No such file"),
        ("--devices 4 --prometheus file:///plan.json", "http or https"),
        ("--devices 4 --prometheus x --over 1h])", "duration"),
        ("--devices 4 --prometheus x --label a}=b", "not a label's name"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, message):
    write_all()
    with pytest.raises(MoescopeError, match=message):
        run(*arguments.split())


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe",
        b'{"physical_to_logical_map": [[0, 1], [0',
        b'{"physical_to_logical_map": [[0, 1], [0]]}',
        b'{"physical_to_logical_map": [[0.5, "x"]]}',
        b'{"physical_to_logical_map": []}',
        b'{"a":' * 100_000,
        b"initial_global_assignments: {x: [0]}",
        b"initial_global_assignments: [",
        b"PK\x05\x06" + bytes(18),
        b"\x93NUMPY\x01",
        b'{"layer_list": []}',
        b'{"layer_list": [{"device_list": []}]}',
        b'{"layer_list": [{"device_list": [{"device_expert": [0.5]}]}]}',
        b'{"layer_list": [{"device_list": [{"device_expert": [0',
        b'{"layer_list": [], "a":' + b"[" * 100_000,
    ],
    ids=lambda content: repr(content[-24:]),
)
def test_a_damaged_plan_gets_one_line_that_names_it(tmp_path, content):
    (tmp_path / "old").write_bytes(content)
    with pytest.raises(MoescopeError, match=r"\Aold: [^\n]+\Z"):
        run("before.json", "--devices", 4, "--current", "old")


def test_from_the_live_agent_it_starts_at_the_engines_own_placement(folder):
    write_all()
    writer = RankWriter(folder, identity(layers=(2, 3, 4), experts=32))
    with np.load("plan.npz") as arrays:
        writer.placement = Placement(arrays["phys2log"], 4)
    with running_agent(folder) as agent:
        writer.add(Steps(AFTER[None], AFTER.sum(axis=1)[None] // 2, np.zeros(1, int), np.ones(1, int)))
        eventually(lambda: writer.publish() or agent.get("/api/v1/load", over="window").is_success)
        assert figures("--dir", folder.root, "--over", "total") == figures("after.json", "--current", "plan.npz")
        writer.publish()
        assert figures("--url", agent.url, "--devices", 8) == figures("after.json", "--devices", 8)


def test_the_live_agents_steps_are_samples_and_apply_says_why_it_moves_nothing(folder):
    writer = RankWriter(folder, identity(layers=(2, 3, 4), experts=32))
    writer.placement = Placement.in_order(3, 32, 4)
    with running_agent(folder) as agent:

        def report(**fields):
            writer.reports.balancer = BalancerReport(**fields)
            route = "/api/v1/placement/balancer"
            eventually(lambda: writer.publish() or fields.items() <= agent.get(route).json().items())

        writer.add(random_steps(writer.identity.model, 40, 4096))
        report(refusal="it is elastic")
        assert [figures("--dir", folder.root)[key] for key in ("samples", "unseen_samples")] == [40, 20]
        with pytest.raises(MoescopeError, match="cannot move the experts: it is elastic"):
            run("--dir", folder.root, "--apply")

        report(nodes=2, groups=4)
        assert "Nothing was moved" in run("--dir", folder.root, "--apply")
        for wrong, words in (("--dense-layers", "3 layers from 3"), ("--devices", "leave out --devices")):
            with pytest.raises(MoescopeError, match=words):
                run("--dir", folder.root, "--apply", "after.json", wrong, 1)
        assert not list(folder.agent.glob("*.placement"))

        writer.publish()
        arguments = ["--dir", str(folder.root), "--apply", "after.json", "--wait", "0"]
        pending = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert pending.exit_code == 3 and "needs traffic" in pending.output
        nodes = read_order(order_path(folder, writer.instance)).slots.reshape(3, 2, -1) // 8
        assert all(len(set(groups)) == 2 for layer in nodes for groups in layer)


def write_history(tmp_path, pods):
    """Each pod is its model, its name and its counters [L, E] by their age in seconds."""
    now = int(time.time())
    lines = [
        f'moe_expert_routes_total{{model={json.dumps(name, ensure_ascii=False)},engine="vllm",pod="{pod}",'
        f'layer="{layer + 2}",expert="{expert}"}} {counters[layer, expert]} {now - age}'
        for name, pod, history in pods
        for layer, expert in np.ndindex(BEFORE.shape)
        for age, counters in history.items()
    ]
    (tmp_path / "history").write_text("\n".join([*lines, "# EOF\n"]))
    blocks = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "history", "tsdb"]
    subprocess.run(blocks, check=True, capture_output=True)


def with_a_restart(load):
    return {300: load * 0, 240: load, 180: load * 0, 120: load}


def test_from_prometheus_it_adds_up_a_whole_deployment(tmp_path):
    model = 'my "model" \\ é'
    pods = [(model, "a", BEFORE), (model, "b", AFTER), ("other", "c", AFTER[:, ::-1])]
    write_history(tmp_path, [(name, pod, with_a_restart(load)) for name, pod, load in pods])
    (tmp_path / "sum.json").write_text(json.dumps((BEFORE + AFTER).tolist()))
    with prometheus(tmp_path, []) as query:
        source = "--prometheus", query.url, "--devices", 4
        for more, file in (([], "sum.json"), (["--label", "pod=b"], "after.json")):
            found, expected = figures(*source, "--model", model, *more), figures(file, "--devices", 4)
            assert found["layers"] == [2, 3, 4]
            assert (found["before"], found["after"]) == pytest.approx((expected["before"], expected["after"]))
        with pytest.raises(MoescopeError, match="several models"):
            run(*source)
        with pytest.raises(MoescopeError, match="/metrics/experts"):
            run(*source, "--over", "1m")
        with pytest.raises(MoescopeError, match="answered 404"):
            run("--prometheus", f"{query.url}/wrong", "--devices", 4)


def test_a_range_from_prometheus_is_cut_into_samples_of_several_scrapes(tmp_path):
    """The traffic changes back and forth every quarter of an hour, and is scraped every minute."""
    counters = np.cumsum([(BEFORE, AFTER)[minute // 15 % 2] for minute in range(60)], axis=0)
    write_history(tmp_path, [("m", "a", dict(zip(range(3570, 0, -60), counters, strict=True)))])
    (tmp_path / "sum.json").write_text(json.dumps(np.pad(BEFORE + AFTER, ((2, 0), (0, 0))).tolist()))
    with prometheus(tmp_path, []) as query:
        source = "--prometheus", query.url, "--devices", 4
        found, tested = figures(*source), figures(*source, "--test", "before.json", "after.json")
    assert (found["samples"], found["unseen_samples"]) == (15, 7)
    assert "the sum of 240s" in found["notes"][0]
    from_the_sum = figures("sum.json", "--devices", 4, "--test", "before.json", "after.json")
    assert min(found["unseen_balancedness"], tested["unseen_balancedness"]) > 0.97
    assert from_the_sum["unseen_balancedness"] < 0.94


def test_a_partial_answer_from_prometheus_is_refused_unless_it_is_allowed(tmp_path):
    write_history(tmp_path, [("m", "a", with_a_restart(BEFORE))])
    store_that_is_down = {"url": f"http://127.0.0.1:{free_port()}/read", "read_recent": True}
    with prometheus(tmp_path, [], remote_read=[store_that_is_down]) as query:
        source = "--prometheus", query.url, "--devices", 4
        with pytest.raises(MoescopeError, match=r"part of the load: .*connection refused.*--allow-partial"):
            run(*source)
        assert "part of the load" in figures(*source, "--allow-partial")["notes"][0]


def test_a_password_stays_out_of_messages():
    with pytest.raises(MoescopeError, match="no Prometheus answers") as caught:
        run("--prometheus", f"http://me:secret@127.0.0.1:{free_port()}", "--devices", 4)
    assert "secret" not in str(caught.value)


LOADERS = {
    "vllm": """
from vllm.distributed.eplb.initial_placement import load
plan = load("plan.npz")
assert plan.num_redundant_experts(32, 4) == 8
rows = [plan.row(layer, 32, 40, 4).tolist() for layer in (2, 3, 4)]
""",
    # Only the server's settings are stood in for.
    "sglang": """
from types import SimpleNamespace as Settings
from unittest.mock import patch
from sglang.srt.eplb import expert_location as location
moe = Settings(init_expert_location="plan.json", ep_num_redundant_experts=8, ep_dispatch_algorithm=None,
               moe_a2a_backend="none")
parallel = Settings(ep_size=4, nnodes=1, elastic_ep_initial_size=None)
shape = location.ModelConfigForExpertLocation(num_layers=6, num_logical_experts=32)
with patch.multiple(location, get_exec=lambda: Settings(moe=moe), get_parallel=lambda: parallel,
                    get_device=lambda: Settings(device="cpu")):
    with patch.object(location.ModelConfigForExpertLocation, "from_model_config", return_value=shape):
        loaded = location.compute_initial_expert_location_metadata(None, 0)
assert (loaded.num_layers, loaded.num_logical_experts, loaded.num_local_physical_experts) == (6, 32, 10)
rows = loaded.physical_to_logical_map[2:5].tolist()
""",
}


@pytest.mark.rig
@pytest.mark.parametrize("engine", LOADERS)
def test_the_engines_own_loader_accepts_the_file(engine):
    if not (activate := RIGS / engine / "activate").exists():
        pytest.skip(f"no rig for {engine}")
    write_all()
    script = f"{LOADERS[engine]}\nprint(rows)"
    loader = subprocess.run(
        ["bash", "-c", '. "$0" && python -c "$1"', activate, script], capture_output=True, text=True
    )
    assert loader.returncode == 0, loader.stderr
    with np.load("plan.npz") as arrays:
        assert json.loads(loader.stdout.splitlines()[-1]) == arrays["phys2log"].tolist()
