import json

import numpy as np
import pytest

from moescope.formats import Routes, write_trace
from tests.support.commands import moescope, refusal, reported
from tests.support.traffic import Router, collapsed, cycled, heated, read_trace, silenced, with_nan

ROUTER = Router(6, 32, 4)
HEALTHY = ROUTER.traffic(8192)
RANDOM = np.random.default_rng(0)


@pytest.fixture
def saved(tmp_path):
    def saved(stream, name="run.npz"):
        write_trace(tmp_path / name, stream.model, [Routes(stream.ids, stream.entropy)])
        return tmp_path / name

    return saved


def faults(report):
    return {held["condition"]: held["layers"] for held in report["conditions"] if held["severity"] != "info"}


FAULTS = {
    "router_collapse": lambda stream: collapsed(stream, 3),
    "nonfinite_logits": lambda stream: with_nan(stream, 3),
    "hot_expert": lambda stream: heated(stream, 3, HEALTHY.tally().counts[3].argmin(), RANDOM, 0.5),
    "dead_experts": lambda stream: silenced(stream, 3, np.argsort(HEALTHY.tally().counts[3])[14:16], RANDOM),
}


@pytest.mark.parametrize("repeats", [1, 11], ids=["short", "long"])
@pytest.mark.parametrize("condition", FAULTS)
def test_a_fault_that_ends_before_the_trace_does_is_reported_with_its_place(saved, condition, repeats):
    before = sum([HEALTHY] * repeats, HEALTHY[:700])
    report = reported(saved(before + FAULTS[condition](HEALTHY[:4096]) + before))
    assert faults(report) == {condition: [3]}
    first, last = report["conditions"][0]["tokens"]
    critical = report["conditions"][0]["severity"] == "critical"
    within = (128, 512)[not critical] if repeats == 1 else (512, 2048)[not critical]
    assert (first, last) == pytest.approx((len(before), len(before) + 4096), abs=within)
    assert first < report["conditions"][0]["detected"] <= last
    assert any("long trace" in note for note in report["notes"]) == (repeats > 1)


def test_a_fault_that_is_there_from_the_start_shows_against_a_baseline(saved):
    run = saved(FAULTS["dead_experts"](HEALTHY))
    assert faults(reported(run)) == {}
    report = reported(run, "--baseline", saved(HEALTHY, "before.npz"))
    assert faults(report) == {"dead_experts": [3]}
    moved = report["comparison"]
    assert moved["layers"][0]["layer"] == 3
    assert {(row["layer"], row["expert"], row["share"]) for row in moved["experts"][:2]} == {
        (3, expert, 0) for expert in report["conditions"][0]["experts"]
    }


def test_drift_is_the_jensen_shannon_divergence_and_other_traffic_is_only_a_note(saved):
    other = Router(6, 32, 4).traffic(8192, kind=1)
    arguments = saved(other), "--baseline", saved(HEALTHY, "before.npz")
    report = reported(*arguments)
    p, q = (stream.tally().counts / (4 * 8192) for stream in (other, HEALTHY))
    bits = sum((side * np.log2(2 * side / (p + q))).sum(axis=1) for side in (p, q)) / 2
    assert [row["drift_bits"] for row in report["layers"]] == pytest.approx(bits)
    assert [row["layer"] for row in report["comparison"]["layers"]] == np.argsort(-bits).tolist()
    assert [(held["condition"], held["severity"]) for held in report["conditions"]] == [("drift", "info")]
    assert [moescope("report", *arguments, "--fail-on", level).status for level in ("info", "warning")] == [1, 0]


def test_mixed_traffic_does_not_drift_from_itself(saved):
    run = saved(HEALTHY + ROUTER.traffic(4096, kind=1) + ROUTER.traffic(4096, kind=2))
    report = reported(run, "--baseline", run)
    assert (report["conditions"], report["comparison"]["drift_bits"], report["comparison"]["experts"]) == ([], 0, [])


def test_the_same_tokens_show_routes_that_changed_even_where_the_counts_did_not(tmp_path):
    first, ids = RANDOM.random(8192) < 0.5, HEALTHY.ids.copy()
    ids[:, 2] = ids[::-1, 2]
    for name, routes in {
        "a": Routes(HEALTHY.ids, None, first),
        "b": Routes(ids, None, first),
        "c": Routes(ids, None, ~first),
    }.items():
        write_trace(tmp_path / name, HEALTHY.model, [routes])
    report = reported(tmp_path / "b", "--baseline", tmp_path / "a")
    moved = report["comparison"]
    assert [(held["condition"], held["layers"]) for held in report["conditions"]] == [("drift", [2])]
    changed = np.mean([len(set(new) - set(old)) for new, old in zip(ids[:, 2], HEALTHY.ids[:, 2], strict=True)]) / 4
    assert {row["layer"]: row["rerouted"] for row in moved["layers"] if row["rerouted"]} == {2: pytest.approx(changed)}
    assert moved["drift_bits"] == 0
    assert "rerouted" not in reported(tmp_path / "c", "--baseline", tmp_path / "a")["comparison"]


def test_the_gate_fails_at_its_severity_and_above_and_only_when_asked(saved):
    good, bad = saved(HEALTHY, "good.npz"), saved(collapsed(HEALTHY, 3))
    assert moescope("report", bad).status == 0
    for level in ("warning", "critical"):
        assert moescope("report", good, "--fail-on", level).status == 0
        result = moescope("report", bad, "--fail-on", level, "--json")
        assert (result.status, result.err) == (1, "Failed on router_collapse\n")
        assert faults(json.loads(result.out)) == {"router_collapse": [3]}


def test_too_few_tokens_get_no_verdict_and_the_report_says_so(saved):
    short = saved(HEALTHY[:150])
    report = reported(short, "--profile", "fixed")
    assert (report["judged"], report["conditions"]) == (False, [])
    assert "Too few tokens to judge" in moescope("report", short).out
    gate = moescope("report", short, "--fail-on", "warning")
    assert (gate.status, "Too few tokens" in gate.err) == (0, True)
    assert moescope("report", short, "--require-verdict").status == 1


def test_the_agents_settings_decide_the_verdict(saved, tmp_path):
    run = saved(HEALTHY)
    assert "expert_imbalance" in faults(reported(run, "--profile", "fixed"))
    (tmp_path / "settings.yaml").write_text("profile: fixed\nconditions: {elbi: -5}\n")
    report = reported(run, "--config", tmp_path / "settings.yaml")
    assert (report["profile"], "expert_imbalance" in faults(report)) == ("fixed", False)


def test_devices_are_judged_only_when_given(saved):
    ranks = np.argsort(np.argsort(-HEALTHY.tally().counts, axis=1), axis=1)
    run = saved(HEALTHY.routed(ranks[np.arange(6)[:, None], HEALTHY.ids]))
    assert faults(reported(run)) == {}
    report = reported(run, "--devices", 8)
    assert list(faults(report)) == ["device_imbalance"]
    assert [(row["devices"], row["worthwhile"]) for row in report["placements"]] == [(8, True)]


def test_bare_counts_give_only_what_they_support_and_a_collapse_still_shows(saved, tmp_path):
    load = tmp_path / "load.json"
    load.write_text(json.dumps({"logical_count": [[0] * 32, *collapsed(HEALTHY, 3).tally().counts.tolist()]}))
    report = reported(load)
    assert faults(report) == {"router_collapse": [4]}
    assert not {"spread", "tokens", "router_entropy", "overflow_modelled"} & report["layers"][0].keys()
    assert not {"cache_miss_curve", "activation_ratios", "tokens"} & report.keys()
    assert reported(load, "--top-k", 4)["layers"][3]["spread"] == pytest.approx(0)
    compared = reported(load, "--baseline", saved(HEALTHY))
    assert (compared["tokens"], compared["comparison"]["layers"][0]["layer"]) == (8192, 4)


def test_a_baseline_of_another_model_is_refused(saved):
    other = saved(Router(5, 32, 4).traffic(100), "other.npz")
    assert "other.npz: the baseline has 5 layers" in refusal("report", saved(HEALTHY), "--baseline", other)


def test_a_collapse_half_way_through_a_short_real_trace_fails_the_gate(test_data, saved):
    code = read_trace(test_data / "traces" / "granite-code.npz")[:3500]
    run = saved(code[:1750] + collapsed(code[1750:], 10))
    (held,) = reported(run)["conditions"]
    assert (held["condition"], held["layers"]) == ("router_collapse", [10])
    assert held["tokens"] == pytest.approx([1750, 3500], abs=64) and held["detected"] <= 1750 + 256
    assert moescope("report", run, "--fail-on", "critical").status == 1


@pytest.mark.parametrize("first_lasts", [1000, 30_000])
def test_two_collapses_are_two_episodes(saved, first_lasts):
    run = cycled(HEALTHY, 28_000)
    run.ids[2048 : 2048 + first_lasts, 1] = run.ids[23_000:, 4] = range(4)
    first, second = reported(saved(run))["conditions"]
    assert (first["layers"], first["tokens"]) == ([1], pytest.approx([2048, min(2048 + first_lasts, 28_000)], abs=128))
    assert (second["layers"], second["tokens"]) == ([4], pytest.approx([23_000, 28_000], abs=128))


def test_nan_on_every_token_since_some_point_is_all_of_them(saved):
    (held,) = reported(saved(HEALTHY[:2000] + with_nan(HEALTHY[:2000], 3)))["conditions"]
    assert (held["value"], held["tokens"]) == (1, pytest.approx([2000, 4000], abs=64))


def test_a_layer_that_stops_routing_gets_a_note(saved):
    run = cycled(HEALTHY, 8192)
    run.ids[3072:, 2] = -1
    assert any("layer 2 after about token 3,072" in note for note in reported(saved(run))["notes"])


def test_a_token_that_takes_one_expert_twice_is_an_invalid_route(saved):
    run = cycled(HEALTHY, 8192)
    run.ids[5000:, 3, 3] = run.ids[5000:, 3, 0]
    assert faults(reported(saved(run))) == {"invalid_routes": [3]}


def test_permuted_experts_in_a_real_trace_are_suspect_and_never_other_traffic(test_data, saved):
    names = "faults/granite-healthy", "faults/granite-experts-permuted", "traces/granite-english"
    healthy, permuted, english = (read_trace(test_data / f"{name}.npz") for name in names)
    for arguments in (
        (saved(healthy + permuted, "mid.npz"),),
        (saved(english + permuted, "other.npz"),),
        (test_data / f"{names[1]}.npz", "--baseline", test_data / f"{names[0]}.npz"),
        (test_data / f"{names[1]}.npz", "--baseline", test_data / f"{names[2]}.npz"),
    ):
        report = reported(*arguments)
        assert "model_suspect" in faults(report), arguments
        assert not any("traffic has changed" in held["advice"] for held in report["conditions"])
