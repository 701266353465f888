import pytest
import torch

import moescope
from moescope.hook.engines.transformers.layers import find_layers
from tests.support.agent import eventually, running_agent
from tests.support.control import scale_routers
from tests.support.models import left_padded, published, tiny_model


def fingerprint(model):
    return find_layers(model).model.fingerprint


def after_a_step(model, handle, folder):
    model(**left_padded([4]))
    handle.flush()
    return published(folder)[0].identity.model.fingerprint


def in_parts(model, weights):
    for name, weight in weights.items():
        model.load_state_dict({name: weight}, strict=False)


LOADS = {
    "whole": lambda model, weights: model.load_state_dict(weights),
    "assigned": lambda model, weights: model.load_state_dict(weights, assign=True),
    "in parts": in_parts,
    "from above": lambda model, weights: torch.nn.Sequential(model).load_state_dict(
        {f"0.{name}": weight for name, weight in weights.items()}
    ),
}


@pytest.mark.parametrize("family", ["mixtral", "hunyuan_v1_moe"])  # The second router's matrix is in a child of it.
@pytest.mark.parametrize("load", LOADS)
def test_loaded_weights_are_another_checkpoint_even_if_a_fault_follows_at_once(load, family, folder):
    model, other = (tiny_model(family, seed, moe_topk=2) for seed in (0, 1))
    old, new = fingerprint(model), fingerprint(other)
    with moescope.attach(model, folder.root) as handle:
        assert after_a_step(model, handle, folder) == old
        callbacks = list(handle.hook.before_step)
        LOADS[load](model, other.state_dict())
        for weight in model.parameters():
            weight.data *= 2
        assert after_a_step(model, handle, folder) == new != old
        assert handle.hook.before_step == callbacks


def test_an_edit_stays_a_fault_of_the_same_checkpoint_when_other_weights_are_loaded(folder):
    model = tiny_model("mixtral")
    old = fingerprint(model)
    with moescope.attach(model, folder.root) as handle:
        scale_routers(model, 4)
        model.load_state_dict({"lm_head.weight": torch.ones(128, 32)}, strict=False)
        assert after_a_step(model, handle, folder) == old != fingerprint(model)


def test_the_agent_shows_the_loaded_checkpoint(folder):
    model, other = tiny_model(), tiny_model(seed=1)
    with running_agent(folder) as agent, moescope.attach(model, folder.root) as handle:
        old = after_a_step(model, handle, folder)
        eventually(lambda: old in agent.get("/metrics").text)
        model.load_state_dict(other.state_dict())
        after_a_step(model, handle, folder)
        eventually(lambda: fingerprint(other) in agent.get("/metrics").text, 20)
