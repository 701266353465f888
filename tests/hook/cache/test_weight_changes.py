"""The cache follows changes to the weights that it holds."""

import copy

import pytest
import torch
import transformers

from moescope.errors import MoescopeError
from moescope.hook.cache.experts import LOOKUPS
from tests.support.cache import BATCH, MIB, cached, logits, resident_bytes
from tests.support.models import tiny_model


def down(model):
    return model.model.layers[1].block_sparse_moe.experts.down_proj


def other_weights():
    return tiny_model(seed=1, intermediate_size=256).state_dict()


def edit_twice_through_one_view(model):
    view = down(model).data[3:]
    view.mul_(2)
    logits(model)
    view.add_(0.1)


CHANGES = {
    "load": lambda model: model.load_state_dict(other_weights()),
    "assign": lambda model: model.load_state_dict(other_weights(), assign=True),
    "half": lambda model: model.half(),
    "there and back": lambda model: model.to(torch.bfloat16).float(),
    "in place": lambda model: down(model).mul_(2),
    "through data": lambda model: down(model).data[:, 5].zero_(),
    "through the state dict": lambda model: [weight.mul_(1.5) for weight in model.state_dict().values()],
    "new data": lambda model: setattr(down(model), "data", down(model).flip(0)),
    "through one view": edit_twice_through_one_view,
    "shared": lambda model: down(model.share_memory()).mul_(2),
}


@pytest.mark.parametrize("source", ["memory", "checkpoint", "inference mode"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_cached_model_follows_a_change_of_its_weights_as_a_plain_one_does(change, source, tmp_path):
    tiny_model(intermediate_size=256).save_pretrained(tmp_path)

    def build():
        if source == "checkpoint":
            return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        return tiny_model(intermediate_size=256)

    with torch.inference_mode(source == "inference mode"), torch.no_grad():
        plain, model = build(), build()
        cache, before = cached(model, 2, 8), logits(model)
        CHANGES[change](plain), CHANGES[change](model)
    expected = logits(plain)
    assert not torch.equal(expected.float(), before)
    if source == "checkpoint":
        cache.resize(3)
    assert torch.equal(logits(model), expected) and torch.equal(logits(model), expected)
    assert cache.counters()[LOOKUPS].all()
    assert cache.status().slot_bytes == 3 * 3 * down(plain).nbytes // 8
    cache.remove()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert type(down(model)) is torch.nn.Parameter
    with pytest.raises(MoescopeError, match="detached"):
        cache.resize(4)


def test_reloaded_experts_leave_the_memory_again():
    model = tiny_model(num_hidden_layers=1, hidden_size=256, intermediate_size=4096)  # 12 MiB an expert
    weights = copy.deepcopy(model.state_dict())
    cached(model, 1)
    logits(model)
    small = resident_bytes()
    model.load_state_dict(weights)
    logits(model)
    assert resident_bytes() - small < 10 * MIB


def test_weights_lent_for_one_call_are_used_and_not_kept():
    model, other = tiny_model(), tiny_model(seed=1)
    expected, cache = logits(model), cached(model, 2)
    with torch.no_grad():
        assert torch.equal(torch.func.functional_call(model, other.state_dict(), (), BATCH).logits, logits(other))
    assert not cache.counters().any()
    assert torch.equal(logits(model), expected)


def test_a_change_that_the_cache_cannot_follow_is_refused_and_loses_nothing():
    plain, model = tiny_model(), tiny_model()
    cached(model, 2)
    for each in (plain, model):
        down(each).data = down(each).to(torch.float8_e4m3fn)
    with pytest.raises(MoescopeError, match=r"layer 1: they are quantised.*detach"):
        logits(model)
    assert torch.equal(logits(model.float()), logits(plain.float()))
