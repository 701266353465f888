import dataclasses
import threading

import pytest
import torch

import moescope
from moescope.errors import MoescopeError
from moescope.offline.pretrained import load_pretrained
from tests.support import commands
from tests.support.checks import checked, experts_of, letters, modest_expert, save, trained_model, with_experts_permuted
from tests.support.control import closed_loop, outputs
from tests.support.model_faults import KNOWN_FAULTS, NEW_FAULTS, ROUNDINGS, Damage, rounded, scaled
from tests.support.models import GRANITE, published, tiny_model


@pytest.fixture
def model():
    return trained_model()


@pytest.fixture(scope="module")
def reference():
    return moescope.check(trained_model(), letters())


def found(result):
    return result.verdict, result.layer, result.experts


def test_a_working_model_is_unknown_alone_and_the_same_as_itself(model, reference, tmp_path):
    assert found(reference) == ("unknown", None, [])
    assert reference.repeated == 1
    ids = torch.tensor([reference.check.input.prompt[: reference.check.input.list_starts]])
    assert reference.loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)

    reference.save(tmp_path / "good")
    for against in (reference, tmp_path / "good", str(tmp_path / "good")):
        assert found(moescope.check(model, letters(), against)) == ("same", None, [])


def test_rounding_blames_nothing(model, reference):
    with Damage(model) as damage:
        damage.experts(rounded(6))
        assert found(moescope.check(model, letters(), reference)) == ("changed", None, [])
    assert moescope.check(model.bfloat16(), letters(), reference).verdict in ("same", "changed")


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_one_expert_that_is_a_little_off_is_named(model, reference, layer):
    expert = modest_expert(reference.check, layer)
    experts_of(model, layer).down_proj.data[expert] *= 0.9
    result = moescope.check(model, letters(), reference)
    assert found(result) == ("suspect", layer, [expert])
    assert f"layer {layer}, in the tokens of expert {expert}" in result.summary


def test_a_fault_in_attention_is_placed_in_its_own_layer(model, reference):
    model.model.layers[2].self_attn.o_proj.weight.data *= 0.9
    assert found(moescope.check(model, letters(), reference)) == ("suspect", 2, [])


def test_permuted_experts_are_broken_and_without_a_reference_suspect(model, reference):
    with_experts_permuted(model)
    assert found(moescope.check(model, letters(), reference))[:2] == ("broken", 0)
    assert found(moescope.check(model, letters())) == ("suspect", None, [])


def test_a_nan_is_traced_to_its_expert_without_a_reference_and_is_no_reference(model, reference):
    expert = int(reference.check.sketches.ids[1, 100, 0])
    with Damage(model) as damage:
        damage.experts(scaled((expert, 0, 0), torch.nan), [1], ("down_proj",))
        result = moescope.check(model, letters())
    assert found(result) == ("broken", 1, [expert])
    with pytest.raises(MoescopeError, match="reference is of a broken model"):
        moescope.check(model, letters(), result)


def test_a_fault_only_in_decoding_is_found(model, reference):
    model.model.norm.register_forward_hook(lambda _, __, states: -states if states.shape[1] == 1 else None)
    result = moescope.check(model, letters(), reference)
    assert (result.verdict, result.layer, result.loss) == ("broken", None, reference.loss)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss", "mixtral", "llama4_text", "jamba"])
def test_other_families_are_checked_and_their_faults_placed(family):
    model = tiny_model(family, num_hidden_layers=5)
    first = moescope.check(model, letters())
    assert first.check.sketches.seen.all()
    assert found(moescope.check(model, letters(), first)) == ("same", None, [])
    for name, weight in model.model.layers[2].named_parameters():
        if name.endswith("experts.down_proj"):
            weight.data *= 0.5
    assert found(moescope.check(model, letters(), first))[:2] in (("suspect", 2), ("broken", 2))


def test_a_check_leaves_the_model_its_counts_and_other_threads_alone(model, reference, folder):
    def serve_meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            user = threading.Thread(target=outputs, args=[model])
            user.start()
            user.join()
            served.append(32)

    served, random = [], torch.get_rng_state()
    model.train().model.layers[1].eval()
    with moescope.attach(model, folder.root), model.model.layers[2].register_forward_hook(serve_meanwhile):
        assert moescope.check(model, letters(), reference).verdict == "same"
    assert published(folder)[0].totals.tokens.tolist() == [sum(served)] * 4
    assert [layer.training for layer in model.model.layers] == [True, False, True, True]
    assert torch.equal(random, torch.get_rng_state())


def test_the_agents_steering_is_not_blamed_on_the_weights(model, reference, folder):
    with closed_loop(folder, model) as loop:
        plain = outputs(model)
        loop.do(tau=0.2, force=True)
        assert not torch.equal(outputs(model), plain)
        assert moescope.check(model, letters(), reference).verdict == "same"


def test_what_cannot_be_compared_is_refused(model, reference):
    with pytest.raises(MoescopeError, match="another model: it has 4 routed layers of 8 experts, and this one 3"):
        moescope.check(tiny_model(), letters(), reference)
    shifted = dataclasses.replace(reference.check.input, prompt=[5, *reference.check.input.prompt[1:]])
    other = dataclasses.replace(reference, check=dataclasses.replace(reference.check, input=shifted))
    with pytest.raises(MoescopeError, match="tokenizer is not the same"):
        moescope.check(model, letters(), other)
    with pytest.raises(MoescopeError, match="no output layer"):
        moescope.check(model.model, letters())
    with pytest.raises(MoescopeError, match="tokens that the model does not have"):
        moescope.check(tiny_model(vocab_size=64), letters())
    with pytest.raises(MoescopeError, match="not a int"):
        moescope.check(model, letters(), 3)


def test_the_command_saves_compares_and_loads_only_the_first_layers(model, tmp_path):
    good, file, first = save(model, tmp_path / "good"), tmp_path / "good.npz", tmp_path / "first.npz"
    model.model.layers[2].self_attn.o_proj.weight.data *= 0.5
    bad = save(model, tmp_path / "bad")
    assert checked("--checkpoint", good, "-o", file)[0] == 0
    assert checked("--checkpoint", good, "--first-layers", 3, "-o", first)[1]["loss"] is None

    for against in (file, first):
        assert checked("--checkpoint", good, "--against", against)[1]["verdict"] == "same"
        status, report = checked("--checkpoint", bad, "--against", against)
        assert (status, report["layer"], report["experts"]) == (1, 2, [])
    status, report = checked("--checkpoint", bad, "--against", file, "--first-layers", 2)
    assert (status, report["verdict"], report["layers"]) == (0, "same", [0, 1])
    assert commands.moescope("check", "--checkpoint", good, "--against", file).out.startswith("same: The model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--checkpoint", "no/such-folder/at-all"], "cannot load the model"),
        (["--checkpoint", "x", "--against", "absent"], "absent: No such file"),
        (["--checkpoint", "x", "--against", commands.DEMO], "not a saved check"),
        (["--checkpoint", "x", "--url", "127.0.0.1:1"], "choose"),
        (["--first-layers", 2], "need --checkpoint"),
        (["--against", commands.DEMO, "-o", commands.DEMO], "would overwrite"),
    ],
)
def test_a_check_that_cannot_run_exits_with_2(arguments, message):
    assert message in commands.refusal("check", *arguments)


@pytest.fixture(scope="module")
def granite():
    model, tokenizer = load_pretrained(GRANITE, "float32", "cpu")
    return model, tokenizer, moescope.check(model, tokenizer)


def damaged(granite, fault):
    model, tokenizer, reference = granite
    with Damage(model) as damage:
        fault(damage)
        return moescope.check(model, tokenizer, reference)


@pytest.mark.granite
def test_granite_repeats_the_list_and_one_zeroed_expert_of_768_is_named(granite):
    assert (granite[2].verdict, granite[2].repeated) == ("unknown", 1)
    assert found(damaged(granite, KNOWN_FAULTS["expert 5 of layer 8 zeroed"])) == ("suspect", 8, [5])


@pytest.mark.granite
def test_all_experts_of_a_rank_of_granite_that_returns_zeros_are_named(granite):
    result = damaged(granite, KNOWN_FAULTS["experts 24 to 31 zeroed in every layer"])
    assert (result.verdict, result.layer, sorted(result.experts)) == ("broken", 0, list(range(24, 32)))


@pytest.mark.granite
@pytest.mark.slow
@pytest.mark.parametrize("name", ROUNDINGS | KNOWN_FAULTS)
def test_granite_is_blamed_for_harm_and_not_for_rounding(granite, name):
    result = damaged(granite, (ROUNDINGS | KNOWN_FAULTS)[name])
    if name in ROUNDINGS:
        assert found(result) in (("same", None, []), ("changed", None, []))
    else:
        assert result.verdict in ("suspect", "broken")
    if "layer 8" in name:
        assert (result.layer, 5 in result.experts) == (8, True)


@pytest.mark.granite
@pytest.mark.slow
@pytest.mark.parametrize("name", NEW_FAULTS)
def test_other_faults_of_granite_are_placed_and_no_innocent_expert_is_named(granite, name):
    fault, layer, experts = NEW_FAULTS[name]
    result = damaged(granite, fault)
    assert (result.verdict in ("suspect", "broken"), result.layer) == (True, layer)
    assert result.experts == experts if len(experts) == 1 else set(result.experts) <= set(experts)
