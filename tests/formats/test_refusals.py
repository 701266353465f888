"""Bad files get one line and status 2. The huge ones only claim to be: none takes more than a few kilobytes."""

import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moescope.errors import MoescopeError
from moescope.formats import open_routing
from tests.support.commands import refusal

IDS = np.tile(np.arange(4, dtype=np.int8), (50, 2, 1))


class Touches:
    """Creates a file if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def written(save, *values, **arrays):
    buffer = io.BytesIO()
    save(buffer, *values, **arrays)
    return buffer.getvalue()


def npz(**changes):
    return written(np.savez_compressed, **{"ids": IDS, "num_experts": 8} | changes)


def pt(value):
    return written(lambda file: torch.save(value, file))


def claim(shape, descr="|u1", by_column=False):
    header = {"descr": descr, "fortran_order": by_column, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header) + bytes(64)


def archive(compression=zipfile.ZIP_DEFLATED, **changes):
    def save(file):
        with zipfile.ZipFile(file, "w", compression) as members:
            for name, data in ({"ids": written(np.save, IDS), "num_experts": written(np.save, 8)} | changes).items():
                members.writestr(f"{name}.npy", data)

    return written(save)


def load(rows, **extra):
    return json.dumps({"logical_count": rows} | extra).encode()


def own(**changes):
    model = {"name": "m", "layers": [0], "experts": 2, "top_k": 1}
    return load([[1, 2]], moescope={"version": 1, "model": model, "sums": {}} | changes)


BAD = {
    "empty.npz": (b"", "empty"),
    "text.npz": (b"hello", "damaged or has the wrong suffix"),
    "truncated.npz": (npz()[:-40], "truncated"),
    "short.npz": (archive(ids=written(np.save, IDS)[:-9]), "truncated"),
    "header.npz": (archive(ids=b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{"), "header of ids"),
    "other.npz": (written(np.savez, phys2log=IDS), "needs the array 'ids'"),
    "negative.npz": (npz(ids=-IDS), "id -3 is outside"),
    "beyond.npz": (npz(ids=IDS + 5), "id 8 is outside 0 to 7"),
    "nan.npz": (npz(ids=IDS * np.nan), "must be integers"),
    "flat.npz": (npz(ids=IDS[0]), "[tokens, layers, k]"),
    "no-tokens.npz": (npz(ids=IDS[:0]), "no tokens"),
    "no-routes.npz": (npz(ids=IDS * 0 - 1), "no route"),
    "nan-experts.npz": (npz(num_experts=np.nan), "whole number"),
    "layer-ids.npz": (npz(layer_ids=[1, 1]), "each once"),
    "few-layer-ids.npz": (npz(layer_ids=[1]), "one for each layer"),
    "entropy.npz": (npz(entropy=np.ones(3)), "shape (50, 2)"),
    "model.npz": (npz(model=b"[]"), "model is damaged"),
    "newer.npz": (npz(version=2), "upgrade moescope"),
    "pickled.npz": (npz(ids=np.array([Touches()])), "pickled"),
    "pickled.npy": (written(np.save, np.array([Touches()])), "pickled"),
    "pickle.pkl": (pickle.dumps(Touches()), "a pickle"),
    "pickled.pt": (pt({"logical_count": Touches()}), "never loaded"),
    "truncated.npy": (written(np.save, IDS)[:-9], "truncated"),
    "negative.npy": (written(np.save, -IDS - 1), "id -4 is outside"),
    "dense.npy": (written(np.save, IDS * 0), "kernel recorded nothing"),
    "truncated.pt": (pt({"logical_count": torch.ones(2, 4)})[:-40], "truncated"),
    "per-token.pt": (pt({"records": []}), "mode stat"),
    "nan.pt": (pt({"logical_count": torch.full((2, 4), torch.nan)}), "count nan"),
    "ragged.json": (load([[1, 2], [3]]), "ragged"),
    "negative.json": (load([[1, 2], [3, -4]]), "layer 1, expert 1: the count -4"),
    "nan.json": (load([[1, np.nan]]), "count nan"),
    "null.json": (load([[1, None]]), "holds null"),
    "enormous.json": (load([[1, 10**30]]), "beyond the limit"),
    "truncated.json": (load([[1, 2], [3, 4]])[:-5], "truncated"),
    "deep.json": (b"[" * 5000, "nested too deeply"),
    "nested.json": (b"[" * 40 + b"1" + b"]" * 40, "shape"),
    "plan.json": (b'{"physical_to_logical_map": []}', "logical_count"),
    "newer.json": (own(version=2), "upgrade moescope"),
    "sums.json": (own(sums={"tokens": [1, 2]}), "tokens must be"),
    "ragged.csv": (b"1,2,3,4\n5,6\n", "ragged"),
    "many-tokens.npz": (archive(ids=claim((10**12, 58, 8))), "tokens is beyond the limit"),
    "many-layers.npz": (archive(ids=claim((10, 10**9, 8))), "layers is beyond the limit"),
    "many-routes.npz": (archive(ids=claim((10, 58, 10**9))), "a token is beyond the limit"),
    "many-experts.npz": (npz(num_experts=10**12), "experts is beyond the limit"),
    "hollow.npz": (archive(ids=claim((10**7, 128, 8))), "truncated"),
    "huge-member.npz": (archive(num_experts=claim((10**12,))), "beyond the limit"),
    "huge-item.npz": (archive(model=claim((), "|S2000000000")), "beyond the limit"),
    "bzip2.npz": (archive(zipfile.ZIP_BZIP2), "oddly compressed"),
    "many-tokens.npy": (claim((10**12, 58, 8)), "beyond the limit"),
    "many-cells.npy": (claim((10**6, 10**6)), "beyond the limit"),
    "many-passes.pt": (pt({"logical_count": torch.ones(1).expand(10**5, 512, 8192)}), "beyond the limit"),
    "many-experts.json": (own(model={"name": "m", "layers": [0], "experts": 10**12, "top_k": 1}), "beyond the limit"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_line_with_its_cause_and_takes_no_memory(tmp_path, monkeypatch, name):
    content, cause = BAD[name]
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(content)
    refusal("report", name)  # Imports would count as memory.
    tracemalloc.start()
    try:
        line = refusal("report", name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert line.startswith(f"error: {name}: ")
    assert cause in line.removeprefix(f"error: {name}")
    assert peak < 20 << 20
    assert not Path("unpickled").exists()


def test_a_text_file_beyond_the_limit_is_not_read(tmp_path):
    with (tmp_path / "sparse.csv").open("wb") as file:
        file.truncate(65 << 20)
    assert "beyond the limit" in refusal("report", tmp_path / "sparse.csv")


def test_what_is_no_file_is_named_as_text(tmp_path):
    assert "a\\nb\\x1b[31m: No such file" in refusal("report", tmp_path / "a\nb\x1b[31m")
    assert "not a regular file" in refusal("report", tmp_path)


def test_a_flag_may_not_contradict_the_file(tmp_path):
    (tmp_path / "t.npz").write_bytes(npz())
    assert "it has 8 experts, not the 16 given" in refusal("report", tmp_path / "t.npz", "--experts", 16)


WHOLE = [npz(layer_ids=[1, 2]), archive(zipfile.ZIP_STORED), written(np.save, IDS[:3]), own(), b"layer,0,1\n0,5,6\n"]


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(WHOLE), st.integers(0, 2000), st.binary(min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, content, at, damage):
    at %= len(content)
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:at] + damage + content[at + len(damage) :])
    try:
        assert open_routing(path).tally().counts.min() >= 0
    except MoescopeError as error:
        assert str(error).isprintable()
