"""Faults that users of serving engines have reported, in a small model.

Permuted experts are in test_check.py. Reloads and restarts of live engines are in tests/hook/engines.
"""

import pytest
import torch

import moescope
from moescope.hook.engines.transformers.layers import find_layers
from tests.support.checks import experts_of, letters, trained_model
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def reference():
    return moescope.check(trained_model(), letters())


@pytest.mark.parametrize("layers", [range(4), [2]], ids=["every layer", "one layer"])
@pytest.mark.parametrize("rank", range(4))
def test_one_of_four_ranks_returns_zeros_and_its_experts_are_named(reference, rank, layers):
    model, held = trained_model(), {2 * rank, 2 * rank + 1}
    for layer in layers:
        experts_of(model, layer).down_proj.data[list(held)] = 0
    result = moescope.check(model, letters(), reference)
    assert (result.verdict in ("suspect", "broken"), result.layer) == (True, layers[0])
    assert result.experts and set(result.experts) <= held  # One whose tokens tell nothing of their own is not named.


@pytest.mark.parametrize("has_reference", [True, False])
def test_nan_in_the_last_layers_experts_is_critical(reference, has_reference):
    model = trained_model()
    experts_of(model, 3).down_proj.data[:] = torch.nan
    result = moescope.check(model, letters(), reference if has_reference else None)
    assert (result.verdict, result.layer) == ("broken", 3)


@pytest.mark.parametrize("fault", [torch.zeros_like, torch.Tensor.bfloat16], ids=["dropped", "cast to bfloat16"])
def test_a_damaged_correction_bias_changes_the_label_and_a_check_sees_it(fault):
    model = tiny_model("deepseek_v3", num_hidden_layers=5)
    biases = [tensor for name, tensor in model.state_dict().items() if name.endswith("e_score_correction_bias")]
    for bias in biases:
        bias += 7  # As in real checkpoints, an offset that chooses nothing, and leaves bfloat16 few bits for the rest.
    reference = moescope.check(model, letters())
    for bias in biases:
        bias.copy_(fault(bias))
    result = moescope.check(model, letters(), reference)
    assert find_layers(model).model.fingerprint != reference.check.model.fingerprint
    assert (result.verdict, result.layer, "correction bias" in result.summary) == ("suspect", 1, True)
