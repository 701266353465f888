import numpy as np
import pytest
import torch

from moescope.errors import MoescopeError
from moescope.offline.evaluate import Evaluator
from moescope.routing.tuning import Tuning
from tests.support.control import scale_routers
from tests.support.models import chosen_ids, count, tiny_model

PROMPT = list(range(3, 40))


def test_routers_that_withhold_their_ids_take_a_temperature_and_refuse_a_bias():
    model, halved = tiny_model("llama4_text"), tiny_model("llama4_text")
    scale_routers(halved, 0.5)
    with chosen_ids(halved) as calls, torch.no_grad():
        expected = halved(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    evaluator, tuning = Evaluator(model), Tuning((0, 1, 2), tau=np.full(3, 2.0))
    run = evaluator.run(tuning, PROMPT)
    assert torch.equal(run.log_probabilities, expected)
    np.testing.assert_array_equal(run.counts, count(calls, [torch.ones(len(PROMPT))], 8))
    plain, steered = evaluator.compare([tuning], [PROMPT])
    assert steered["entropy"] > plain["entropy"] and 0 < steered["moved"] < 1
    with pytest.raises(MoescopeError, match="do not hand out their choice"):
        evaluator.run(Tuning((0, 1, 2), bias=np.eye(3, 8, dtype=np.float32)), PROMPT)
