import json
from dataclasses import replace

import numpy as np
import pytest

from moescope.errors import MoescopeError
from moescope.formats.check import read_check, write_check
from moescope.routing.check import OUTPUT_WIDTH, projection
from tests.support.made_up_checks import made_up


@pytest.mark.parametrize("experts", [256, 512])
def test_a_check_comes_back_whole_and_takes_under_a_megabyte_at_61_by_256(tmp_path, experts):
    check = made_up(layers=61, experts=experts, top_k=8)
    outputs = np.random.default_rng(0).normal(size=(*check.sketches.seen.shape, OUTPUT_WIDTH)).astype(np.float16)
    check = replace(check, sketches=replace(check.sketches, outputs=outputs))
    write_check(tmp_path / "check", check)
    read = read_check(tmp_path / "check")

    assert experts > 256 or (tmp_path / "check").stat().st_size < 1_000_000
    arrays = {"sketches", "noise", "loss"}
    assert {n: v for n, v in vars(read).items() if n not in arrays} == {
        n: v for n, v in vars(check).items() if n not in arrays
    }
    assert all(np.array_equal(values, getattr(check.sketches, name)) for name, values in vars(read.sketches).items())
    assert np.array_equal(read.loss, check.loss)


def facts(**changes):
    return lambda arrays: {
        "check": np.frombuffer(json.dumps(json.loads(arrays["check"].tobytes()) | changes).encode(), "u1")
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (facts(version=2), "version 2 is unknown"),
        (facts(model=None), "description is damaged"),
        (facts(input={"prompt": [1], "answer": [], "list_starts": 0, "copy_starts": 0}), "input is damaged"),
        (lambda arrays: {"logits": arrays["logits"][1:]}, "`logits` is missing or damaged"),
        (lambda arrays: {"ids": arrays["ids"].astype(str)}, "`ids` is missing or damaged"),
    ],
)
def test_a_damaged_check_is_refused_with_the_cause(tmp_path, change, message):
    write_check(tmp_path / "good", made_up())
    with np.load(tmp_path / "good") as arrays:
        np.savez(tmp_path / "bad.npz", **dict(arrays) | change(arrays))
    with pytest.raises(MoescopeError, match=message):
        read_check(tmp_path / "bad.npz")


def test_what_is_no_whole_check_is_refused(tmp_path):
    write_check(path := tmp_path / "check", made_up())
    for content, message in [(path.read_bytes()[:5000], "truncated"), (b"", "not a saved"), (b"{}", "not a saved")]:
        path.write_bytes(content)
        with pytest.raises(MoescopeError, match=message):
            read_check(path)


def test_the_signs_behind_every_saved_check_never_change():
    assert (projection(256, 14)[0] * 16).tolist() == [-1, 1, 1, -1, -1, 1, 1, 1, -1, -1, 1, -1, 1, -1]
