"""Routed experts from an engine, with the rows that it left at zero."""

import numpy as np
import pytest

from moescope.formats import npy, open_routing
from moescope.routing.measures import elbi
from tests.support.traffic import Router


def read(tmp_path, ids, **hints):
    np.save(tmp_path / "routed.npy", ids.astype(np.uint8))
    return open_routing(tmp_path / "routed.npy", **hints)


def ids_of(trace, chunk):
    with trace.routes() as routes:
        return np.concatenate([routes(min(chunk, trace.tokens - at)).ids for at in range(0, trace.tokens, chunk)])


@pytest.mark.parametrize(("top_k", "layers"), [(4, 2), (1, 8)])
def test_tokens_that_are_all_zero_are_skipped_with_a_note(tmp_path, monkeypatch, top_k, layers):
    monkeypatch.setattr(npy, "CHUNK_IDS", 100)
    ids = Router(layers, 16, top_k).traffic(200).ids
    recorded = np.arange(200) % 50 >= 40
    trace = read(tmp_path, ids * recorded[:, None, None], experts=16)
    assert trace.notes == ("The engine left 160 of 200 tokens at zero, and they are skipped.",)
    for chunk in (3, 40):
        assert np.array_equal(ids_of(trace, chunk), ids[recorded])


def test_a_row_of_zeros_in_one_layer_is_no_route_and_a_dense_layer_is_no_loss(tmp_path):
    ids = Router(3, 16, 4).traffic(100).ids
    ids[:, 0] = 0
    assert read(tmp_path, ids).notes == ()
    ids[:90, 2] = 0
    trace = read(tmp_path, ids)
    assert (trace.model.layers, trace.tally().tokens.tolist()) == ((1, 2), [100, 10])
    assert "90 rows" in trace.notes[0]


def test_with_one_expert_a_token_and_few_layers_zeros_are_routes(tmp_path):
    trace = read(tmp_path, np.array([[[0], [0]], [[0], [3]], [[2], [1]]]))
    assert (trace.tokens, trace.notes, trace.tally().counts[0].tolist()) == (3, (), [2, 0, 1, 0])


def test_a_dump_that_someone_has_brought(test_data):
    trace = open_routing(test_data / "faults" / "routed-zero-prompt-rows.npy", experts=64)
    assert (trace.tokens, round(elbi(trace.tally().counts).mean(), 3)) == (800, 0.575)
