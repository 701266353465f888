"""The `checkpoint` label: in transformers, and from the stream of tensors that an engine loads."""

import dataclasses
import logging
from types import SimpleNamespace as Fields

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import moescope
from moescope.formats import open_routing
from moescope.formats.bias import bias_from
from moescope.health.store import BaselineStore
from moescope.hook.engines.loading import sample_loads, weight_digests
from moescope.hook.engines.transformers.layers import find_layers
from moescope.routing.model import joined
from tests.support import commands
from tests.support.checks import experts_of, letters, save, with_experts_permuted
from tests.support.model_faults import rounded
from tests.support.models import left_padded, published, tiny_model

FLOAT32 = Fields(dtype=torch.float32)


def facts(model):
    return find_layers(model).model


def bias_of(model):
    return model.model.layers[2].mlp.gate.e_score_correction_bias


def deepseek():
    return tiny_model("deepseek_v3", first_k_dense_replace=0)


CHANGES = {
    "one expert's gate": lambda model: experts_of(model, 1).gate_up_proj.data[5, :16].mul_(1.001),
    "one expert's up": lambda model: experts_of(model, 1).gate_up_proj.data[5, 16:].mul_(1.001),
    "one expert's down": lambda model: experts_of(model, 2).down_proj.data[7].mul_(1.001),
    "experts permuted": with_experts_permuted,
    "experts in 8 bits": lambda model: rounded(8)(experts_of(model, 0).down_proj.data),
    "bias dropped": lambda model: bias_of(model).zero_(),
    "bias in bfloat16": lambda model: bias_of(model).copy_(bias_of(model).bfloat16()),
    "all in bfloat16": lambda model: model.bfloat16(),
    "stated quantisation": lambda model: setattr(model.config, "quantization_config", {"quant_method": "fp8"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_with_the_same_routers_has_another_label(change):
    model = deepseek()
    before = facts(model)
    CHANGES[change](model)
    after = facts(model)
    assert before.fingerprint != after.fingerprint and before.differs_from(after)
    assert before.router_fingerprint == after.router_fingerprint != before.fingerprint


@pytest.mark.parametrize("change", list(CHANGES)[:7])
def test_the_label_follows_a_load_of_such_weights_and_of_the_first_ones_again(change, folder):
    model, first, other = deepseek(), deepseek(), deepseek()
    CHANGES[change](other)
    with moescope.attach(model, folder.root) as handle:
        for wanted in (other, first):
            changed = {name: new for name, new in wanted.state_dict().items() if new.ne(model.state_dict()[name]).any()}
            model.load_state_dict(changed, strict=False)
            model(**left_padded([4]))
            handle.flush()
            assert published(folder)[0].identity.model == facts(wanted)


def test_a_model_whose_weights_are_offloaded_has_no_label():
    assert facts(deepseek().to("meta")).fingerprint == ""


def test_a_quantised_rollout_finds_the_baselines_and_the_bias_that_were_stored_under_the_released_label(tmp_path):
    model = deepseek()
    released = dataclasses.replace(facts(model), weights=())
    document = {"version": 1, "checkpoint": released.fingerprint, "layers": released.layers, "bias": [[0.1] * 8] * 3}
    rounded(4)(experts_of(model, 0).down_proj.data)
    old, new = BaselineStore(tmp_path, released), BaselineStore(tmp_path, facts(model))
    assert (new.learned, new.pinned) == (old.learned, old.pinned)
    assert bias_from(document, facts(model)).shape == (3, 8)


def test_the_expert_cache_leaves_the_label_alone(folder):
    model = deepseek()
    before = facts(model)
    with moescope.attach(model, folder.root, cache_size=2) as handle:
        model(**left_padded([9]))
        model.load_state_dict(deepseek().state_dict())
        model(**left_padded([9]))
        handle.flush()
        assert facts(model) == published(folder)[0].identity.model == before


def test_a_trace_has_the_label_of_the_model_that_was_recorded(tmp_path):
    model = deepseek()
    (tmp_path / "prompts.txt").write_text("hello")
    files = "--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "trace.npz"
    labels = set()
    for dtype in ("bfloat16", "float32"):
        arguments = "--model", save(model, tmp_path / "model"), "--device", "cpu", "--dtype", dtype
        assert commands.moescope("record", *arguments, *files).status == 0
        labels.add(label := open_routing(tmp_path / "trace.npz").model.fingerprint)
    assert (label, len(labels)) == (facts(model).fingerprint, 2)
    assert moescope.check(model, letters()).check.model.fingerprint == label


def test_what_an_earlier_release_wrote_is_no_other_checkpoint_and_stages_join():
    whole = facts(deepseek())
    released = dataclasses.replace(whole, weights=())
    assert released.fingerprint == whole.router_fingerprint and not whole.differs_from(released)
    parts = ("layers", "digests", "weights")
    stages = [
        dataclasses.replace(whole, **{name: getattr(whole, name)[s] for name in parts}) for s in (slice(1, 3), slice(1))
    ]
    assert joined(stages).fingerprint == whole.fingerprint


class Served(nn.Module):
    """As an engine's model: it takes what it needs from a stream of the checkpoint's tensors."""

    def __init__(self, config=FLOAT32):
        super().__init__()
        self.experts, self.config = nn.Identity(), config
        sample_loads(self, config)

    def load_weights(self, weights):
        return [name for name, _ in weights]

    def digests(self, layers=(0, 1, 2), bias=None):
        return weight_digests(self, self.config, 8, dict.fromkeys(layers, bias))


def stored(model, path):
    model.save_pretrained(path)
    return load_file(path / "model.safetensors")


def loaded(weights, config=FLOAT32):
    served = Served(config)
    assert served.load_weights(iter(weights.items())) == list(weights)
    return served


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "jamba"])
def test_an_engine_gets_the_digests_of_transformers_from_the_files_in_any_order(family, dtype, tmp_path):
    model = tiny_model(family)
    weights = stored(model, tmp_path)
    wanted = facts(model.to(dtype))
    for order in (weights, dict(reversed(weights.items()))):
        assert loaded(order, Fields(dtype=dtype)).digests(wanted.layers) == wanted.weights
    assert not set(Served(Fields(dtype=dtype)).digests(wanted.layers)) & set(wanted.weights)


def test_an_update_of_one_tensor_changes_its_layer_until_it_is_undone(tmp_path):
    weights = stored(tiny_model("qwen3_moe"), tmp_path)
    served, name = loaded(weights), "model.layers.1.mlp.experts.3.up_proj.weight"
    before = served.digests()
    served.load_weights(weights=[(name, weights[name] * 2)])
    assert [old == new for old, new in zip(before, served.digests(), strict=True)] == [True, False, True]
    served.load_weights({name: weights[name], name.replace("model.", "mtp."): weights[name] * 3}.items())
    assert served.digests() == before


def test_ranks_agree_that_are_handed_only_their_own_experts(tmp_path):
    weights = stored(tiny_model("qwen3_moe"), tmp_path)
    ranks = [loaded({name: w for name, w in weights.items() if f"experts.{other}." not in name}) for other in (0, 7)]
    assert ranks[0].digests() == ranks[1].digests()


def test_an_engine_shows_its_quantisation_and_its_bias_but_not_its_kernel():
    def digests(asked=None, stated=None, bias=None):
        config = Fields(dtype=torch.bfloat16, quantization=asked, hf_config=Fields(quantization_config=stated))
        return Served(config).digests(bias=bias)

    bias, gptq = torch.linspace(0.1, 0.9, 8), {"quant_method": "gptq"}
    assert (
        len({digests(), digests("fp8"), digests("gptq", gptq), digests(bias=bias), digests(bias=bias.bfloat16())}) == 5
    )
    assert (digests("gptq_marlin", gptq), digests(bias=bias * 0)) == (digests("gptq", gptq), digests())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int32, torch.uint8])
def test_quantised_experts_and_their_scales_count(dtype):
    values, scales = torch.arange(8 * 4 * 4).view(8, 4, 4).to(dtype), torch.rand(8, 1, 4).mT
    others = (values, scales), (values.view(torch.uint8).flip(0).view(dtype), scales), (values, scales * 2)
    names = "layers.0.mlp.experts.down_proj", "layers.0.mlp.experts.down_proj_scale"
    assert len({loaded(dict(zip(names, each, strict=True))).digests([0]) for each in others}) == 3


def test_a_load_goes_on_whatever_it_holds_and_no_trace_of_it_is_read(caplog):
    class Trace(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError("it was read")

    name, served = "layers.0.mlp.experts.down_proj", Served()
    unread = [(name, torch.ones(8, 2, 2).as_subclass(Trace)), (name, torch.ones(8, 2, 2, device="meta")), (name, None)]
    with caplog.at_level(logging.WARNING, "moescope"):
        assert (served.load_weights(unread), served.digests(), caplog.messages) == ([name] * 3, Served().digests(), [])
        assert served.load_weights(iter([(1, 2), (3, 4)])) == [1, 3]
    assert len(caplog.messages) == 1
