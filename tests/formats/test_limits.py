"""Files that really are large. Those past a limit are refused before they are parsed, and the rest read as usual."""

import json
import tracemalloc
from functools import partial

import numpy as np
import pytest

from moescope.errors import MoescopeError
from moescope.formats import open_routing, plans, write_load
from moescope.formats.bias import bias_document, bias_from, read_bias_file, write_bias_file
from moescope.routing.model import Model
from moescope.routing.tally import Tally

SIZE = 8 << 20
read_plan = partial(plans.read_plan, layers=(0,))


def many(item):
    return ",".join([item] * (SIZE // (len(item) + 1)))


GIANTS = {
    "layers.json": (open_routing, '{"logical_count": [%s]}', "[1,2]", "layers is beyond the limit of 512"),
    "experts.json": (open_routing, '{"logical_count": [[%s]]}', "1.0", "experts is beyond the limit of 8,192"),
    "passes.json": (open_routing, '{"logical_count": [%s]}', "[[1]]", "passes is beyond the limit of 100,000"),
    "ragged.json": (open_routing, '{"logical_count": [[1], %s]}', "[1,2]", "ragged"),
    "ragged-pass.json": (open_routing, '{"logical_count": [[[1]], [%s]]}', "[1]", "ragged"),
    "deep.json": (open_routing, '{"logical_count": [%s]}', "[[[1]]]", "nested too deeply"),
    "objects.json": (open_routing, '{"logical_count": [%s]}', "{}", "only numbers"),
    "nan.json": (open_routing, '{"logical_count": [%s]}', "[1,2,NaN]", "layers is beyond the limit"),
    "truncated.json": (open_routing, '{"logical_count": [%s', "[1,2]", "truncated"),
    "other-key.json": (open_routing, '{"other": [%s]}', "[1,2]", "no such key"),
    "keys.json": (open_routing, "{%s}", '"a":[]', "no such key"),
    "sums.json": (open_routing, '{"moescope": {"sums": {"tokens": [%s]}}}', "[1]", "layers is beyond the limit"),
    "model.json": (open_routing, '{"moescope": {"model": [%s]}}', "[]", "bytes of model is beyond the limit"),
    "bare.json": (open_routing, "[%s]", "[1,2]", "layers is beyond the limit"),
    "layers.csv": (open_routing, "%s", "\n17,28", "layer 512 is beyond the limit"),
    "experts.csv": (open_routing, "%s", "17", "a line is beyond the limit"),
    "bias.json": (read_bias_file, '{"bias": [%s]}', "[0.5]", "layers is beyond the limit"),
    "plan.json": (read_plan, '{"physical_to_logical_map": [%s]}', "[0,1]", "layers is beyond the limit"),
    "map.json": (read_plan, '{"layer_list": [{"device_list": [{"device_expert": [%s]}]}]}', "0", "values is beyond"),
    "layers.yaml": (read_plan, "initial_global_assignments: {%s}", "0: [0]", "layers is beyond the limit"),
    "slots.yaml": (read_plan, "initial_global_assignments:\n  0: [%s]", "0", "slots is beyond the limit"),
}


def refused(read, path):
    """The message with which `read` refuses the file, and the most memory that it took."""
    tracemalloc.start()
    try:
        with pytest.raises(MoescopeError) as raised:
            read(path)
        return str(raised.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", GIANTS)
def test_a_giant_is_refused_in_a_few_times_its_size(tmp_path, name):
    read, frame, item, cause = GIANTS[name]
    (tmp_path / name).write_text(frame % many(item))
    message, peak = refused(read, tmp_path / name)
    assert cause in message.removeprefix(str(tmp_path / name))
    assert peak < 4 * SIZE


def test_a_vllm_plan_is_refused_by_its_header(tmp_path):
    np.savez_compressed(tmp_path / "p.npz", phys2log=np.zeros((SIZE // 8, 8), np.int8), layer_ids=[0], world_size=2)
    message, peak = refused(read_plan, tmp_path / "p.npz")
    assert "layers is beyond the limit" in message
    assert peak < SIZE


@pytest.mark.parametrize("shape", [(512, 1024), (64, 8192), (3, 512, 256), (100_000, 2, 2)])
def test_a_large_file_at_a_limit_is_read_whatever_its_other_keys_hold(tmp_path, shape):
    counts = np.random.default_rng(0).integers(1, 1000, shape)
    document = {"rate": [np.nan, -np.inf], "logical_count": counts.tolist(), "other": [[]] * 1000}
    (tmp_path / "l.json").write_text(json.dumps(document, indent=1), encoding="utf-8-sig")
    assert (open_routing(tmp_path / "l.json").tally().counts == counts.reshape(-1, *shape[-2:]).sum(axis=0)).all()


def test_moescopes_own_large_files_are_read_whole(tmp_path):
    model, random = Model("m", tuple(range(512)), 1024, 8, ("digest",) * 512), np.random.default_rng(0)
    sums = {"counts": random.integers(1, 1000, (512, 1024)), "device_routes": random.random((512, 256))}
    write_load(tmp_path / "l.json", model, Tally(**vars(Tally.zeros(512, 1024)) | sums))
    load = open_routing(tmp_path / "l.json")
    assert load.model == model
    assert all((getattr(load.tally(), name) == values).all() for name, values in sums.items())
    bias = random.uniform(-1, 1, (512, 1024))
    write_bias_file(tmp_path / "b.json", bias_document(model, bias))
    assert np.allclose(bias_from(read_bias_file(tmp_path / "b.json"), model), bias, atol=1e-5)


def test_yaml_that_is_no_plan_is_never_built(tmp_path):
    (tmp_path / "p.yaml").write_text(f"other: {[[0] * 256] * 256}")
    message, peak = refused(read_plan, tmp_path / "p.yaml")
    assert "not a plan" in message
    assert peak < SIZE
