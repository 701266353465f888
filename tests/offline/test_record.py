import json
import zipfile

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from moescope.formats import open_routing, write_trace
from moescope.formats.prompts import read_prompts
from moescope.offline.pretrained import encode, load_pretrained
from moescope.offline.record import Tracer
from tests.support.agent import eventually, running_agent
from tests.support.commands import DEMO, moescope, refusal, reported
from tests.support.models import GRANITE, chosen_ids, tiny_model

WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", "confidential", "merger", "tomorrow"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"


def saved_model(folder, family):
    model = tiny_model(family)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("family", "layers"), [("granitemoe", [0, 1, 2]), ("deepseek_v3", [1, 2])])
def test_a_trace_holds_the_experts_that_the_model_chose_and_no_text(tmp_path, family, layers):
    model, prompts, out = saved_model(tmp_path / "model", family), tmp_path / "prompts.jsonl", tmp_path / "t.npz"
    entries = [{"prompt": "merger tomorrow " * 9}, {"messages": [{"role": "user", "content": "confidential merger"}]}]
    prompts.write_text("\n".join(map(json.dumps, entries)))
    result = moescope(
        "record", "--model", tmp_path / "model", "--prompts", prompts, "-o", out, "--max-tokens", 5, "--device", "cpu"
    )
    assert result.out == f"Wrote 9 tokens of 2 prompts (1 cut at --max-tokens) to {out}\n"
    assert "100%" in result.err
    with chosen_ids(model) as calls:
        for ids in ([6, 7, 6, 7, 6], [3, 5, 6, 4]):
            model(torch.tensor([ids]))
    with np.load(out) as trace:
        assert set(trace) == {
            "version",
            "num_experts",
            "layer_ids",
            "model",
            "ids",
            "entropy",
            "first",
            "next_token_loss",
            "input_digest",
        }
        assert trace["version"] == 1
        assert np.flatnonzero(trace["next_token_loss"] == -1).tolist() == [4, 8]
        assert trace["layer_ids"].tolist() == layers
        assert trace["ids"].tolist() == torch.stack([torch.cat(calls[layer]) for layer in layers], 1).tolist()
        assert trace["first"].tolist() == [1, 1, 0, 0, 0, 1, 1, 0, 1]
    with zipfile.ZipFile(out) as archive:
        assert not any(b"merger" in archive.read(name) for name in archive.namelist())


def test_entropy_is_that_of_the_routers_softmax():
    model, ids = tiny_model("mixtral"), list(range(3, 40))
    logits = torch.stack(model(torch.tensor([ids]), output_router_logits=True).router_logits, 1)
    expected = torch.distributions.Categorical(logits=logits.detach()).entropy()
    assert Tracer(model).routes(ids).entropy == pytest.approx(expected.numpy(), abs=1e-5)


def test_a_model_whose_routers_withhold_their_ids_is_recorded(tmp_path):
    model, prompts, out = saved_model(tmp_path / "model", "llama4_text"), tmp_path / "prompts.txt", tmp_path / "t.npz"
    prompts.write_text("confidential merger tomorrow")
    result = moescope("record", "--model", tmp_path / "model", "--prompts", prompts, "-o", out, "--device", "cpu")
    assert result.status == 0, result.err
    with chosen_ids(model) as calls:
        model(torch.tensor([[5, 6, 7]]))
    with np.load(out) as trace:
        assert np.sort(trace["ids"]).tolist() == np.sort(np.stack([ids for (ids,) in calls.values()], 1)).tolist()
        assert (trace["entropy"] > 0).all()


def test_an_answer_is_recorded_after_its_prompt():
    model, prompt = tiny_model(), [5, 9, 7]
    whole = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0].tolist()
    assert np.sort(Tracer(model).routes(prompt, 6).ids).tolist() == np.sort(Tracer(model).routes(whole).ids).tolist()


def record(tmp_path, checkpoint, text):
    prompts, out = tmp_path / "prompts.txt", tmp_path / f"{checkpoint}.npz"
    prompts.write_text(text)
    result = moescope("record", "--model", tmp_path / checkpoint, "--prompts", prompts, "-o", out, "--device", "cpu")
    assert result.status == 0, result.err
    return out


def test_the_input_digest_follows_the_tokens_and_their_prompts_and_not_the_model(tmp_path):
    saved_model(tmp_path / "a", "granitemoe")
    saved_model(tmp_path / "b", "mixtral")
    texts = "user merger\ntomorrow", "user\nmerger tomorrow", "tomorrow\nuser merger", "user user\ntomorrow"
    digests = [open_routing(record(tmp_path, "a", text)).input_digest for text in texts]
    assert len(set(digests)) == len(texts)
    assert open_routing(record(tmp_path, "b", texts[0])).input_digest == digests[0]


def test_a_head_that_gives_nan_fails_the_gate_though_no_router_sees_it(tmp_path):
    model = saved_model(tmp_path / "model", "mixtral")
    model.lm_head.weight.data[9, 0] = torch.nan
    model.save_pretrained(tmp_path / "model")
    result = moescope("report", record(tmp_path, "model", "user merger tomorrow"), "--fail-on", "critical")
    assert (result.status, result.err) == (1, "Failed on model_broken\n")


@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_without_a_head_has_a_loss_only_if_its_embeddings_are_the_head(tmp_path, tied):
    saved_model(tmp_path / "model", "mixtral")
    tiny_model("mixtral", tie_word_embeddings=tied).model.save_pretrained(tmp_path / "model")
    trace = open_routing(record(tmp_path, "model", "user merger tomorrow"))
    assert (trace.tokens, trace.loss is not None) == (3, tied)


def test_a_chat_template_gets_the_same_date_every_day(tmp_path):
    saved_model(tmp_path, "mixtral")
    _, tokenizer = load_pretrained(str(tmp_path), device="cpu")
    tokenizer.chat_template = "{{ 'merger' if strftime_now('%Y-%m-%d') == '2025-01-01' else 'tomorrow' }}"
    assert encode(tokenizer, [{"role": "user", "content": ""}], 9) == [WORDS.index("merger")]


def test_what_cannot_be_recorded_gets_one_line(tmp_path, folder):
    prompts, out = tmp_path / "prompts.txt", tmp_path / "t.npz"
    prompts.write_text("merger")
    saved_model(tmp_path / "dense", "llama")
    trace = "record", "--prompts", prompts, "--device", "cpu", "--model"
    assert "no Mixture-of-Experts layers" in refusal(*trace, tmp_path / "dense", "-o", out)
    assert "cannot load the model" in refusal(*trace, tmp_path, "-o", out)
    assert "would overwrite" in refusal(*trace, tmp_path, "-o", prompts)
    assert "both --model and --prompts" in refusal("record", "--model", tmp_path, "-o", out)
    assert "no agent watches" in refusal("record", "--dir", folder.root, "-o", tmp_path / "load.json")
    assert not out.exists()


def test_an_agents_load_is_saved_whole_and_either_file_can_be_pinned(tmp_path, folder):
    out, trace = tmp_path / "load.json", open_routing(DEMO)
    with running_agent(folder) as agent:
        assert "no engine has published" in refusal("record", "--dir", folder.root, "-o", out)
        assert moescope("replay", DEMO, "--dir", folder.root).status == 0
        eventually(lambda: agent.counts().sum() == trace.tally().counts.sum())
        for source in (["--dir", folder.root], ["--url", agent.url, "--window"]):
            assert moescope("record", *source, "-o", out).status == 0
            report = reported(out, "--baseline", DEMO)
            assert (report["tokens"], report["comparison"]["drift_bits"]) == (trace.tokens, 0)
            assert report["mean"]["router_entropy"] == pytest.approx(reported(DEMO)["mean"]["router_entropy"])
            assert report["activation_ratios"] == trace.model.activation_ratios()
        for file in (out, DEMO):
            assert moescope("baseline", "reset", "--dir", folder.root).status == 0
            assert agent.value("moe_baseline_pinned") == 0
            assert moescope("baseline", "pin", file, "--dir", folder.root).status == 0
            assert agent.value("moe_baseline_pinned") == 1


def round_to_4_bits(model, group=128):
    """Round-to-nearest with a scale for each group of weights, in every matrix of the decoder's layers."""
    for weight in model.model.layers.parameters():
        if weight.ndim > 1:
            groups = weight.data.view(-1, group)
            scale = groups.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / 7
            groups.div_(scale).round_().mul_(scale)


@pytest.mark.granite
@pytest.mark.parametrize("prompts", [2, pytest.param(48, marks=pytest.mark.slow)])
def test_granite_drifts_from_its_4_bit_rounding_and_not_from_itself(tmp_path, prompts):
    model, tokenizer = load_pretrained(GRANITE, device="cpu")
    inputs = [encode(tokenizer, prompt, 512) for prompt in read_prompts(DEMO.with_name("prompts.jsonl"))[:prompts]]

    def recorded(name):
        tracer = Tracer(model)
        write_trace(tmp_path / name, tracer.model, map(tracer.routes, inputs))
        return reported(tmp_path / name, "--baseline", tmp_path / "first.npz")

    recorded("first.npz")
    again = recorded("again.npz")
    assert (again["conditions"], again["comparison"]["experts"]) == ([], [])
    assert (again["comparison"]["drift_bits"], again["comparison"]["rerouted"]) == (0, 0)
    round_to_4_bits(model)
    rounded = recorded("rounded.npz")
    moved = rounded["comparison"]
    assert [held["condition"] for held in rounded["conditions"] if held["layers"]] == ["drift"]
    assert moved["rerouted"] > 0.05
    assert min(row["drift_bits"] for row in moved["layers"]) > 1e-4
    assert len(moved["experts"]) == 20
