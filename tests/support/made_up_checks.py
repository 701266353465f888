"""Checks of any size, with random sketches and no model behind them."""

from dataclasses import replace

import numpy as np

from moescope.routing.check import LOGITS_WIDTH, Check, Sketches
from moescope.routing.check_input import CheckInput
from moescope.routing.model import Model

GIVEN = CheckInput.of(lambda text, _: range(1000, 1200))


def made_up(layers=16, experts=32, top_k=4, loss=2.0, repeats=True, noise=0.0, seed=1, **fields):
    """All have the same sketches, but for `noise`, which `seed` draws."""
    random, shape = np.random.default_rng(0), (layers, len(GIVEN.prompt))
    logits = random.normal(size=(*shape, LOGITS_WIDTH))
    logits += noise * np.random.default_rng(seed).normal(size=logits.shape)
    ids = random.random((*shape, experts)).argsort()[..., :top_k].astype(np.int16)
    losses = np.where(np.arange(shape[1] - 1) < GIVEN.copy_starts, loss, 0.01).astype(np.float32)
    model = Model("made-up", tuple(range(3, 3 + layers)), experts, top_k, ("0123456789ab",) * layers)
    sketches, generated = (
        Sketches(np.ones(shape, bool), logits.astype(np.float16), ids),
        GIVEN.answer if repeats else [0],
    )
    return replace(Check(model, GIVEN, sketches, np.zeros(layers), losses, generated, "vllm", "bfloat16"), **fields)


def with_faulty_expert(check, row, expert, size=0.1):
    """Its tokens differ in every later layer. `expert` may be several."""
    logits, tokens = check.sketches.logits.copy(), np.isin(check.sketches.ids[row], expert).any(axis=1)
    logits[row + 1 :, tokens] += size * np.random.default_rng(2).normal(size=logits[row + 1 :, tokens].shape)
    return replace(check, sketches=replace(check.sketches, logits=logits))
