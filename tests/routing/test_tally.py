"""What a tally makes of the fields of step records that only some sources know."""

from dataclasses import replace

import numpy as np

from moescope.routing.steps import Steps
from moescope.routing.tally import Tally

# Two steps of 10 and 30 tokens. The second layer saw nothing.
TOKENS = np.array([[10, 0], [30, 0]])
STEPS = Steps(TOKENS[:, :, None].repeat(2, axis=2), TOKENS, np.zeros(2, int), np.ones(2, int))


def test_a_step_whose_input_is_unknown_is_neither_varied_nor_repetitive():
    tally = Tally.of(replace(STEPS, distinct=np.array([1, 0]), inputs=np.array([10, 0])))
    assert (tally.distinct.tolist(), tally.inputs.tolist()) == ([1, 0], [10, 0])


def test_distinct_tokens_by_themselves_mean_that_all_input_was_known():
    assert Tally.of(replace(STEPS, distinct=np.array([1, 5]))).inputs.tolist() == [40, 0]


def test_audits_are_summed_and_those_of_positions_hold_for_every_layer():
    positions = {"positions_audited": np.array([9, 29]), "positions_invalid": np.array([0, 2])}
    tally = Tally.of(replace(STEPS, audited=TOKENS, invalid=TOKENS // 10, **positions).thinned(2))
    assert (tally.audited.tolist(), tally.invalid.tolist()) == ([40, 0], [4, 0])
    assert (tally.positions_audited.tolist(), tally.positions_invalid.tolist()) == ([38, 38], [2, 2])
    assert not tally.compared.any()
