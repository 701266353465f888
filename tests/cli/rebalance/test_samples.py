"""`rebalance plan` and `rebalance size` on several samples of the traffic."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from moescope.cli.rebalance import loads, plan, size
from moescope.errors import MoescopeError
from moescope.formats import Routes, write_trace
from moescope.routing.model import Model, Parameters
from moescope.routing.placement import Placement
from moescope_rebalance.placement import separate
from moescope_rebalance.placement.verdict import balance
from tests.support.planners import mixed_traffic
from tests.support.traffic import Router, write_stream

OLD, NOW, LATER = (run.astype(int) for run in mixed_traffic(layers=3, experts=32, steps=16, kept=0.3))
ROUTER = Router(3, 32, 4)


@pytest.fixture(autouse=True)
def _quick_plans_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(separate, "MAX_RESTARTS", 2)


def files(name, samples):
    paths = [Path(f"{name}{number}.json") for number in range(len(samples))]
    for path, sample in zip(paths, samples, strict=True):
        path.write_text(json.dumps(sample.tolist()))
    return paths


def run(command, *arguments):
    result = CliRunner().invoke(command.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def figures(command, *arguments):
    return json.loads(run(command, *arguments, "--json"))


def written(devices):
    with np.load("plan.npz") as arrays:
        return Placement(arrays["phys2log"], devices)


def counted(ids):
    """[S, tokens, L, k] -> [S, L, E]"""
    return np.eye(32, dtype=int)[ids].sum(axis=(1, 3))


def test_the_figure_for_test_files_is_that_of_the_written_plan_on_them():
    arguments = *files("now", NOW), "--test", *files("later", LATER), "--devices", 4
    found = figures(plan, *arguments, "-o", "plan.npz")
    assert (found["samples"], found["unseen_samples"]) == (16, 16)
    assert found["unseen_balancedness"] == pytest.approx(balance(written(4), LATER))
    assert found["after"] == pytest.approx(balance(written(4), NOW))
    assert found["saving"] == pytest.approx(1 - found["unseen_before"] / found["unseen_balancedness"])
    first_figure = run(plan, *arguments).splitlines()[1]
    assert f"-> {found['unseen_balancedness']:.3f} on 16 samples of unseen traffic" in first_figure


def test_the_later_half_is_held_out_for_the_figure_but_the_plan_is_made_from_all():
    paths = files("load", [*OLD[:3], *NOW[:2]])
    found = figures(plan, *paths, "--devices", 4)
    by_hand = figures(plan, *paths[:3], f"--test={paths[3]}", paths[4], "--devices", 4)
    assert found["unseen_balancedness"] == by_hand["unseen_balancedness"] < 0.9 < found["after"]


def test_it_says_so_when_nothing_is_unseen():
    arguments = *files("now", NOW[:1]), "--devices", 4
    assert figures(plan, *arguments)["unseen_balancedness"] is None
    assert "no unseen traffic" in run(plan, *arguments)


def test_a_plan_that_does_not_hold_on_unseen_traffic_is_not_recommended():
    even = np.full((3, 32), 10_000)
    found = figures(plan, *files("now", NOW[:1]), "--test", *files("even", [even]), "--devices", 4, "--slots", 40)
    assert found["after"] > found["before"] + 0.1
    assert found["saving"] < 0
    assert figures(plan, "now0.json", "--test", "even0.json", "--devices", 4)["worthwhile"] is False


def test_the_passes_of_a_dump_are_samples_too():
    ring = np.concatenate([NOW, NOW[:4] * 0])
    assert figures(plan, *files("ring", [ring]), "--devices", 4) == figures(plan, *files("now", NOW), "--devices", 4)


def test_a_trace_is_scored_step_by_step_and_a_long_one_is_thinned(monkeypatch):
    stream = ROUTER.traffic(40 * 64 + 9)
    steps, trace = counted(stream.ids[: 40 * 64].reshape(40, 64, 3, 4)), write_stream("trace.npz", stream)
    arguments = trace, "--devices", 4, "--step-tokens", 64, "-o", "plan.npz"
    found = figures(plan, *arguments)
    assert (found["samples"], found["after"]) == (40, pytest.approx(balance(written(4), steps)))
    monkeypatch.setattr(loads, "_KEPT_STEPS", (1, 15))
    found = figures(plan, *arguments)
    assert (found["samples"], found["after"]) == (14, pytest.approx(balance(written(4), steps[::3])))
    assert "one in 3" in found["notes"][0]
    assert figures(plan, trace, "--devices", 4, "--step-tokens", 2000)["samples"] == 1


def test_files_must_be_of_one_model_but_need_not_all_show_its_last_expert():
    np.save("low.npy", ROUTER.traffic(100).ids % 7 + 1)
    assert figures(plan, "low.npy", *files("now", NOW[:1]), "--devices", 4)["experts"] == 32
    assert "Give --experts" in run(plan, "low.npy", "--devices", 4)
    for other, message in ((NOW[0, :2], "other layers"), (NOW[0, :, :16], "16 experts")):
        with pytest.raises(MoescopeError, match=message):
            run(plan, "now0.json", *files("other", [other]), "--devices", 4)
    with pytest.raises(MoescopeError, match="--test has 2 routed layers"):
        run(plan, "now0.json", "--test", *files("other", [NOW[0, :2]]), "--devices", 4)


def test_size_gives_a_row_for_each_gpus_and_spare_slots_with_the_figure_of_that_plan():
    paths = files("now", NOW)
    found = figures(size, *paths, "--devices", "4,6", "--spare", "0,3,4", "--expert-mib", 512)
    rows = {(row["devices"], row["spare"]): row for row in found["placements"]}
    assert list(rows) == [(4, 0), (4, 4), (6, 4)], "slots are rounded up to a multiple of the GPUs"
    row = rows[4, 4]
    planned = figures(plan, *paths, "--devices", 4, "--slots", 36)
    assert (row["static"], row["in_order"]) == pytest.approx((planned["unseen_balancedness"], planned["reference"]))
    assert (row["experts_per_device"], row["gib_per_device"]) == (27, 13.5)
    assert (row["copies"], row["rebalanced"]) == (0, pytest.approx(row["static"])), "the traffic has not changed"
    assert rows[6, 4]["busiest"] < row["busiest"] < 0.26


def test_size_shows_what_rebalancing_gains_and_copies_when_the_traffic_changes():
    arguments = *files("old", OLD), "--test", *files("now", NOW), "--devices", 8, "--spare", 8
    (row,) = figures(size, *arguments)["placements"]
    assert row["rebalanced"] > row["static"] + 0.08
    assert 0 < row["copies"] < 3 * 40 / 3
    assert row["gib_per_device"] is None
    assert f"{row['static']:.3f}       {row['rebalanced']:.3f}" in run(size, *arguments)


def test_size_predicts_misses_from_what_came_before_and_memory_from_the_recorded_model():
    model = Model("m", (0,), 8, 1, parameters=Parameters(total=9 << 29, routed=8 << 29))
    earlier, later = [0] * 5 + [1] * 3, [0] * 4 + [1] * 2 + [7] * 2
    write_trace(Path("trace.npz"), model, [Routes(np.array(earlier * 8 + later * 8).reshape(-1, 1, 1))])
    found = figures(size, "trace.npz", "--step-tokens", 64)
    assert found["offloads"][0] == {"resident": 2, "gib": 2, "misses": 0.25}
    assert {(row["devices"], row["rebalanced"]) for row in found["placements"]} == {(2, None)}


def test_size_says_so_when_nothing_is_unseen():
    assert "these figures flatter" in run(size, *files("now", NOW[:1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--devices 4,x", "must list whole numbers"),
        ("--devices 0", "--devices must be from 1"),
        ("--devices 12 --node-devices 8", "do not fill machines"),
        ("--node-devices 0", "1 or more"),
        ("--groups 5", "--groups must divide"),
        ("--expert-mib nan", "above 0"),
        (f"--devices {','.join('2' * 9)} --spare {','.join('2' * 9)}", "81 rows is beyond the limit"),
    ],
)
def test_size_names_the_fix_for_bad_arguments(arguments, message):
    with pytest.raises(MoescopeError, match=message):
        run(size, *files("now", NOW[:1]), *arguments.split())
