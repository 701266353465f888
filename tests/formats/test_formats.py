import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from moescope.errors import MoescopeError
from moescope.formats import Routes, open_routing, write_load, write_trace
from moescope.routing.model import Model, Parameters
from moescope.routing.tally import FIELDS, Tally

MODEL = Model("org/name", (1, 2, 5), 16, 4, ("a", "b", "c"), "sigmoid", True, Parameters(1000, 800, 50))


def random_ids(tokens, layers=3, experts=16, top_k=4):
    return np.random.default_rng(0).random((tokens, layers, experts)).argsort(axis=2)[:, :, :top_k]


def counted(ids, experts=16):
    return [np.bincount(layer[layer >= 0], minlength=experts).tolist() for layer in ids.transpose(1, 0, 2)]


@pytest.mark.parametrize("step", [1, 7, 512, 30_000, 10**9])
def test_a_trace_is_cut_into_steps_of_any_size(tmp_path, step):
    ids = random_ids(50_000 if step > 7 else 500)
    ids[::3, 2] = -1
    ids[::5, 1, 3] = -1
    np.savez(tmp_path / "t.npz", ids=ids, num_experts=16)
    batches = list(open_routing(tmp_path / "t.npz").steps(step))
    pieces = [ids[start : start + step] for start in range(0, len(ids), step)]
    assert np.concatenate([batch.counts for batch in batches]).tolist() == [counted(piece) for piece in pieces]
    tokens = [(piece >= 0).any(axis=2).sum(axis=0).tolist() for piece in pieces]
    assert np.concatenate([batch.tokens for batch in batches]).tolist() == tokens


@pytest.mark.parametrize("stored", [np.uint8, ">i2", np.uint64, np.asfortranarray])
def test_a_trace_may_hold_any_type_of_integer_in_any_order(tmp_path, stored):
    ids = random_ids(100)
    saved = stored(ids) if stored is np.asfortranarray else ids.astype(stored)
    np.savez_compressed(tmp_path / "t.npz", ids=saved, num_experts=[16.0], layer_ids=[9, 3, 4])
    trace = open_routing(tmp_path / "t.npz")
    assert (trace.model.layers, trace.tally().counts.tolist()) == ((3, 4, 9), counted(ids[:, [1, 2, 0]]))


def test_a_written_trace_keeps_the_model_entropy_and_variety_and_numpy_reads_it(tmp_path):
    ids, entropy, first = random_ids(600), np.full((600, 3), 2.5), np.arange(600) % 4 == 0
    entropy[:100, 1] = np.nan
    pieces = (Routes(ids[part], entropy[part], first[part]) for part in (slice(250), slice(250, None)))
    assert write_trace(tmp_path / "t.npz", MODEL, pieces) == 600
    trace = open_routing(tmp_path / "t.npz")
    tally = trace.tally()
    assert trace.model == MODEL
    assert (tally.entropy / tally.entropy_weight).tolist() == [2.5] * 3
    assert (tally.nonfinite.tolist(), tally.distinct.tolist()) == ([0, 100, 0], [150] * 3)
    with np.load(tmp_path / "t.npz") as plain:
        assert (plain["ids"] == ids).all()
        assert (plain["num_experts"], plain["layer_ids"].tolist(), plain["version"]) == (16, [1, 2, 5], 1)


def test_an_interrupted_recording_leaves_the_old_file(tmp_path):
    def pieces():
        yield Routes(random_ids(10))
        raise KeyboardInterrupt

    (tmp_path / "t.npz").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_trace(tmp_path / "t.npz", MODEL, pieces())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_load_file_keeps_a_whole_tally_and_has_zero_rows_for_dense_layers(tmp_path):
    random = np.random.default_rng(0)
    blank = replace(Tally.zeros(3, 16), device_routes=np.zeros((3, 4)))
    tally = Tally(**{name: (random.random(v.shape) * 99).astype(v.dtype) for name, v in vars(blank).items()})
    write_load(tmp_path / "l.json", MODEL, tally)
    load = open_routing(tmp_path / "l.json")
    assert (load.model, load.assumed) == (MODEL, set())
    for name in FIELDS:
        assert getattr(load.tally(), name).tolist() == getattr(tally, name).tolist()
    ((record,),) = (list(load.steps()),)
    assert (record.passes.tolist(), Tally.of(record).entropy.tolist()) == ([0], tally.entropy.tolist())
    rows = np.array(json.loads((tmp_path / "l.json").read_text())["logical_count"])
    assert rows.any(axis=1).tolist() == [False, True, True, False, False, True]


@pytest.mark.parametrize("form", ["json", "json with bom and floats", "json ring", "rows", "pt", "npy"])
def test_engine_dumps_give_the_counts_without_the_dense_layers(tmp_path, form):
    counts = np.array([[0] * 16, *counted(random_ids(100)), [0] * 16])
    ring = np.stack([counts - counts // 2, counts * 0, counts // 2])
    path = tmp_path / "dump"
    with path.open("wb") as file:
        if form == "pt":
            dump = {"rank": 0, "logical_count": torch.tensor(ring).int(), "average_utilization_rate_over_window": None}
            torch.save(dump, file)
        elif form == "npy":
            np.save(file, counts)
        elif form == "rows":
            file.write(json.dumps(counts.tolist()).encode())
        else:
            values = {"json": counts, "json ring": ring}.get(form, counts * 1.0)
            file.write(json.dumps({"logical_count": values.tolist()}).encode("utf-8-sig" if "bom" in form else "utf-8"))
    load = open_routing(path)
    assert (load.model.layers, load.tally().counts.tolist()) == ((1, 2, 3), counts[1:4].tolist())
    assert (load.assumed, load.depth) == ({"top_k"}, 5)
    assert open_routing(path, top_k=2).tokens == 200


def test_only_a_pt_dump_needs_torch(tmp_path, monkeypatch):
    torch.save({"logical_count": torch.ones(2, 4)}, tmp_path / "dump.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MoescopeError, match="needs torch"):
        open_routing(tmp_path / "dump.pt")


def test_vllm_routed_experts_lose_their_dense_layers_and_take_the_number_of_experts(tmp_path):
    ids = random_ids(100).astype(np.uint8)
    ids[:, 0] = 0
    np.save(tmp_path / "r.npy", ids)
    trace = open_routing(tmp_path / "r.npy")
    assert (trace.model.layers, trace.assumed) == ((1, 2), {"experts"})
    assert trace.tally().counts.tolist() == counted(ids[:, 1:])
    assert open_routing(tmp_path / "r.npy", experts=20).tally().counts.tolist() == counted(ids[:, 1:], 20)


def test_a_trace_at_the_promised_size_of_model_is_read(tmp_path):
    ids = np.broadcast_to(np.arange(2041, 2049), (10, 129, 8))
    np.savez(tmp_path / "t.npz", ids=ids, num_experts=2049)
    assert open_routing(tmp_path / "t.npz").tally().counts.tolist() == counted(ids, 2049)
