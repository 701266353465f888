"""The report's figures, against calculations that share no code with it."""

import math
import tracemalloc

import numpy as np
import pytest

from tests.support.commands import reported
from tests.support.traffic import Router

SHARED = (
    "esft-lite-intent", "esft-lite-law", "granite-chinese", "granite-code", "granite-english", "granite-loop",
    "qwen3-30b-one-prompt",
)  # fmt: skip


def check(path, step=512):
    with np.load(path) as trace:
        ids, experts = trace["ids"].astype(int), int(trace["num_experts"])
    top_k = ids.shape[2]
    report = reported(path, "--step-tokens", step)
    beyond = {row["capacity_factor"]: 0 for row in report["overflow"]}
    assert [row["layer"] for row in report["layers"]] == list(range(ids.shape[1]))
    for row, chosen in zip(report["layers"], ids.transpose(1, 0, 2), strict=True):
        steps = [
            np.bincount(part[part >= 0], minlength=experts) for part in np.split(chosen, range(step, len(ids), step))
        ]
        counts = sum(steps)
        shares = counts[counts > 0] / counts.sum()
        entropy = -(shares * np.log(shares)).sum()
        over = {f: sum((c - math.ceil(f * c.sum() / experts)).clip(0).sum() for c in steps) for f in beyond}
        beyond = {factor: beyond[factor] + over[factor] for factor in beyond}
        assert row.pop("counts") == counts.tolist()
        assert row == pytest.approx(
            {
                "layer": row["layer"],
                "tokens": (chosen >= 0).any(axis=1).sum(),
                "elbi": 1 - counts.std() / counts.mean(),
                "load_entropy": entropy,
                "spread": (entropy - math.log(top_k)) / math.log(experts / top_k),
                "peak_to_mean": counts.max() / counts.mean(),
                "unique_per_step": np.mean([np.count_nonzero(c) for c in steps if c.any()]),
                "unique_per_window": len(shares),
                "overflow_modelled": over[2] / counts.sum(),
                "hottest_expert": counts.argmax(),
            },
            abs=1e-12,
        )
    assert [row["overflow"] for row in report["overflow"]] == pytest.approx(
        [n / (ids >= 0).sum() for n in beyond.values()]
    )
    loads = np.array([np.bincount(layer[layer >= 0], minlength=experts) for layer in ids.transpose(1, 0, 2)])
    for row in report["placements"]:
        devices = loads.reshape(len(loads), row["devices"], -1).sum(axis=2)
        assert row["before"] == pytest.approx(devices.mean(axis=1).sum() / devices.max(axis=1).sum())
        assert row["before"] < row["after"] <= 1
    return report


@pytest.mark.parametrize("name", SHARED)
def test_real_traces_give_the_measures_of_plain_numpy_and_no_fault(test_data, name):
    path = test_data / "traces" / f"{name}.npz"
    report = check(path)
    assert report["conditions"] == []
    assert report["judged"] == (report["tokens"] >= 2048)
    assert reported(path, "--baseline", path)["conditions"] == []


@pytest.mark.parametrize("step", [3, 100, 512])
def test_a_trace_with_skipped_tokens_gives_the_measures_of_plain_numpy(tmp_path, step):
    ids = Router(3, 16, 4).traffic(1300).ids
    ids[:700, 2] = -1
    np.savez(tmp_path / "t.npz", ids=ids, num_experts=16)
    check(tmp_path / "t.npz", step)


def test_the_miss_curve_falls_to_nothing_at_the_experts_in_use(tmp_path):
    ids = np.random.default_rng(0).random((4096, 2, 8)).argsort(axis=2)[:, :, :2]
    np.savez(tmp_path / "t.npz", ids=ids, num_experts=16)
    curve = reported(tmp_path / "t.npz")["cache_miss_curve"]
    assert curve == pytest.approx([max(1 - size / 8, 0) for size in range(17)], abs=0.02)


def test_memory_does_not_grow_with_the_trace(tmp_path):
    ids, peaks = Router(8, 256, 8).traffic(1024).ids.astype(np.uint8), []
    for repeats in (1, 132, 396):
        np.savez(tmp_path / "t.npz", ids=np.tile(ids, (repeats, 1, 1)), num_experts=256)
        tracemalloc.start()
        assert reported(tmp_path / "t.npz", "--step-tokens", 64, "--devices", 2)["tokens"] == 1024 * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + (4 << 20)
