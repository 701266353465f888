"""Small placement problems of every shape, and what every answer to one must satisfy."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from moescope.routing.placement import Placement


@st.composite
def problems(draw, samples=()):
    """Two loads [*samples, L, E], the arguments of `plan`, and any placement at all that holds every expert."""
    nodes, layers = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    groups, devices = nodes * draw(st.integers(1, 3)), nodes * draw(st.integers(1, 4))
    experts = groups * draw(st.integers(1, 4))
    fewest = -(-experts // devices)
    slots = devices * draw(st.integers(fewest, experts // nodes))
    counts = st.sampled_from([0, 1, 1000, 10**15]) | st.integers(0, 5000)
    loads = [draw(arrays(np.int64, (*samples, layers, experts), elements=counts).filter(np.any)) for _ in range(2)]
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    spare = random.integers(-1, experts, (layers, devices * draw(st.integers(fewest, fewest + 2)) - experts))
    table = random.permuted(np.hstack([np.tile(np.arange(experts), (layers, 1)), spare]), axis=1)
    return *loads, {"devices": devices, "slots": slots, "nodes": nodes, "groups": groups}, Placement(table, devices)


def held(placement):
    return [[set(device) for device in layer.reshape(placement.devices, -1).tolist()] for layer in placement.slots]


def assert_sound(placement, experts, devices, slots, nodes, groups):
    assert placement.slots.shape[1] == slots
    for row, layer in zip(placement.slots, held(placement), strict=True):
        assert set(row) == set(range(experts))
        assert {len(device) for device in layer} == {slots // devices}, "a device holds an expert twice"
        assert sum(len(set(node // (experts // groups))) for node in row.reshape(nodes, -1)) == groups


def moves_between(old, new):
    layers = zip(held(old), held(new), strict=True)
    return sum(len(now - was) for before, after in layers for was, now in zip(before, after, strict=True))
