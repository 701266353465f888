"""Kernels round differently, most of all in bfloat16 on a GPU. That must raise no verdict, and hide no fault."""

import pytest
import torch

import moescope
from tests.support.checks import letters, trained_model, with_experts_permuted
from tests.support.models import tiny_model

KERNELS = [("eager", "eager"), ("batched_mm", "sdpa"), ("grouped_mm", "sdpa")]  # of the experts, and of attention


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def deep_model():
    """Noise grows with depth. Its weights are random, so only its routers mean anything."""
    return tiny_model(num_hidden_layers=24, num_local_experts=32, num_experts_per_tok=4, initializer_range=0.05)


@pytest.mark.parametrize("make", [trained_model, deep_model])
def test_another_precision_and_other_kernels_are_blamed_for_nothing(make, device):
    model = make()
    references = [moescope.check(model, letters())]
    model.to(device, torch.bfloat16)
    references.append(moescope.check(model, letters()))
    assert moescope.check(model, letters(), references[-1]).verdict == "same"
    for experts, attention in KERNELS:
        model.set_experts_implementation(experts)
        model.set_attn_implementation(attention)
        for reference in references:
            result = moescope.check(model, letters(), reference)
            assert result.verdict in ("same", "changed") and result.layer is None, (experts, attention, result)


def test_a_fault_still_shows_through_that_noise(device):
    reference = moescope.check(trained_model().to(device, torch.bfloat16), letters())
    damaged = with_experts_permuted(trained_model()).to(device, torch.bfloat16)
    assert moescope.check(damaged, letters(), reference).verdict == "broken"
