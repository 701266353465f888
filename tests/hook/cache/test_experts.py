import copy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import moescope
from moescope.errors import MoescopeError
from moescope.formats.prompts import read_prompts
from moescope.hook.cache import experts as cache_module
from moescope.hook.cache.experts import BYTES, LOOKUPS, MISSES, STALL
from moescope.hook.cache.memory import free_bytes
from moescope.hook.cache.weight import CachedWeight
from moescope.hook.engines.transformers.layers import find_layers
from moescope.routing.cache import MissCurve
from moescope.routing.steps import Steps
from tests.support.agent import eventually, running_agent
from tests.support.cache import BATCH, MIB, cached, logits, resident_bytes
from tests.support.models import GRANITE, chosen_ids, left_padded, published, tiny_model

PROMPTS = Path(moescope.__file__).with_name("demo") / "prompts.jsonl"


def measured_and_predicted(model, cache, batches):
    found = find_layers(model).model
    cache.counters()
    past = transformers.DynamicCache(config=model.config)
    with chosen_ids(model) as calls:
        for batch in batches:
            logits(model, {"input_ids": batch, "cache": past, "logits_to_keep": 1})
    counts = [[np.bincount(ids.flatten(), minlength=found.experts) for ids in layer] for layer in calls.values()]
    counts, each = np.array(counts).swapaxes(0, 1), np.ones(len(batches), int)
    curve = MissCurve(*counts.shape[1:])
    curve.feed(Steps(counts, counts.sum(axis=2) // found.top_k, each, each))
    counters = cache.counters().sum(axis=1)
    assert counters[LOOKUPS] == counts.sum()
    return counters[MISSES] / counters[LOOKUPS], curve.ratios()[cache.size]


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("granitemoe", torch.float32),
        ("qwen3_moe", torch.bfloat16),
        ("deepseek_v3", torch.bfloat16),
        ("gpt_oss", torch.float32),  # transposed, with biases
        ("nemotron_h", torch.float32),  # no gate
    ],
)
def test_outputs_are_bit_identical_at_every_size(family, dtype, implementation, monkeypatch):
    model = tiny_model(family).to(dtype)
    model.set_experts_implementation(implementation)
    batches = [BATCH, left_padded([1])]
    expected = [logits(model, batch) for batch in batches]
    monkeypatch.setattr(CachedWeight, "_whole", lambda _: pytest.fail("it loaded every expert at once"))
    cache = cached(model, 1, 8)
    for size in (1, 2, 3, 4, 8, 7, 6, 5):
        cache.resize(size)
        assert all(torch.equal(logits(model, batch), plain) for batch, plain in zip(batches, expected, strict=True))
    cache.remove()
    assert torch.equal(logits(model), expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_on_a_gpu_outputs_are_bit_identical_and_experts_leave_it(implementation):
    model = tiny_model(intermediate_size=256).to("cuda", torch.bfloat16)
    model.set_experts_implementation(implementation)
    batch = {name: tensor.cuda() for name, tensor in BATCH.items()}
    expected, before = logits(model, batch), torch.cuda.memory_allocated()
    cache = cached(model, 1, 8)
    assert torch.cuda.memory_allocated() <= before - 6 * cache.status().slot_bytes
    for size in range(1, 9):
        cache.resize(size)
        assert torch.equal(logits(model, batch), expected)


@pytest.mark.parametrize(("tokens", "steps", "size"), [(1, 100, 2), (8, 40, 4), (512, 4, 6)])
def test_the_predicted_miss_ratio_is_the_measured_one(tokens, steps, size):
    model = tiny_model()
    batches = torch.randint(3, 128, (steps, tokens, 1), generator=torch.Generator().manual_seed(0))
    measured, predicted = measured_and_predicted(model, cached(model, size), batches)
    assert 0.05 < measured == pytest.approx(predicted, abs=0.001)


def test_a_repeated_step_is_loaded_once_and_then_hits():
    model = tiny_model()
    cache, batch = cached(model, 2), left_padded([1])
    logits(model, batch)
    first = cache.counters().sum(axis=1)
    assert first[BYTES] == first[MISSES] * cache.status().slot_bytes / 3 > 0
    assert first[STALL] > 0
    logits(model, batch)
    assert cache.counters().sum(axis=1).tolist() == [6, 0, 0, 0]


@pytest.mark.parametrize("source", ["memory", "checkpoint"])
def test_only_the_resident_experts_take_memory(source, tmp_path, monkeypatch):
    model = tiny_model(num_hidden_layers=1, hidden_size=256, intermediate_size=4096)  # 12 MiB an expert
    if source == "checkpoint":
        model.save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "no copy is needed"))
    expected, before = logits(model), resident_bytes()
    cache = cached(model, 1, 8)
    assert torch.equal(logits(model), expected)
    small = resident_bytes()
    assert before - small > 60 * MIB
    cache.resize(8)
    assert resident_bytes() - small > 75 * MIB
    cache.resize(1)
    assert resident_bytes() - small < 10 * MIB


@pytest.mark.parametrize("edited", [False, True])
def test_a_checkpoints_weights_keep_their_alignment_and_any_edits(tmp_path, edited):
    tiny_model(intermediate_size=256).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    weight = model.model.layers[0].block_sparse_moe.experts.down_proj
    assert weight.data_ptr() % 64, "the checkpoint happens to be aligned, so this shows nothing"
    if edited:
        weight.data *= 2
    expected = logits(model)
    cache = cached(model, 1)
    assert torch.equal(logits(model), expected)
    cache.remove()
    assert torch.equal(logits(model), expected)


def test_a_cached_model_can_still_be_saved_copied_and_run_with_gradients_on():
    model = tiny_model()
    weights, expected = copy.deepcopy(model.state_dict()), logits(model)
    with torch.inference_mode():
        cache = cached(model, 2)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    assert not cache.counters().any()
    assert torch.equal(model(**BATCH).logits, expected)


def test_an_operation_that_the_cache_does_not_know_gets_the_whole_weight():
    stored = torch.arange(24.0).reshape(2, 3, 4)
    weight = CachedWeight(stored, stored.device, stored.__getitem__)
    assert torch.equal(torch.bmm(torch.ones(2, 1, 4), weight.transpose(1, 2)), stored.sum(2)[:, None])
    assert torch.equal(weight[:, 1], stored[:, 1])
    assert torch.equal(weight.sum(0), stored.sum(0))


def test_threads_can_run_and_resize_at_once():
    model = tiny_model()
    expected, cache, same = logits(model), cached(model, 1, 8), []

    def work():
        for size in (1, 3, 2, 1, 4) * 2:
            cache.resize(size)
            same.append(torch.equal(logits(model), expected))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 30


@pytest.mark.parametrize("size", [0, -1, 5, 2.5, float("nan"), True, "3"])
def test_a_size_out_of_range_is_refused_with_the_range(size):
    cache = cached(tiny_model(), 2, 4)
    with pytest.raises(MoescopeError, match="from 1 to 4"):
        cache.resize(size)
    assert cache.size == 2


def test_it_does_not_grow_beyond_the_free_memory(monkeypatch):
    cache = cached(tiny_model(), 2, 8)
    room = int(2.5 * cache.status().slot_bytes)
    monkeypatch.setattr(cache_module, "free_bytes", lambda _: room)
    with pytest.raises(MoescopeError, match="room for a cache of 4 experts a layer, not 5"):
        cache.resize(5)
    cache.resize(4)


def test_running_out_of_memory_while_growing_keeps_the_old_size(monkeypatch):
    model = tiny_model()
    expected, cache, allocate, left = logits(model), cached(model, 2, 8), cache_module.allocate, iter(range(15))

    def failing(*arguments):
        if next(left, None) is None:
            raise torch.OutOfMemoryError
        return allocate(*arguments)

    monkeypatch.setattr(cache_module, "allocate", failing)
    with pytest.raises(MoescopeError, match="stays at 2"):
        cache.resize(8)
    assert torch.equal(logits(model), expected)
    assert cache.counters()[MISSES].all()


def test_free_memory_respects_the_container_and_counts_page_cache_as_free(tmp_path):
    files = {"max": "1000", "current": "900", "stat": "anon 600\nactive_file 200\ninactive_file 50\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert free_bytes(torch.device("cpu"), tmp_path) == 350
    (tmp_path / "memory.max").write_text("max\n")
    assert free_bytes(torch.device("cpu"), tmp_path) > MIB


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"cache_size": 9}, {}, "cache_size must be a whole number from 1 to 8"),
        ({"cache_size": 4, "cache_max": 3}, {}, "cache_max must be a whole number from 4 to 8"),
        ({"cache_max": 3}, {}, "no size"),
        ({}, {"MOESCOPE_CACHE_SIZE": "half"}, "MOESCOPE_CACHE_SIZE must be a whole number"),
        ({"cache_size": 2}, {"tempdir": "/nonexistent"}, "set TMPDIR"),
    ],
)
def test_a_refused_cache_leaves_the_model_as_it_was(folder, monkeypatch, arguments, variables, message):
    model = tiny_model()
    expected = logits(model)
    for name, value in variables.items():
        monkeypatch.setattr("tempfile.tempdir", value) if name == "tempdir" else monkeypatch.setenv(name, value)
    with pytest.raises(MoescopeError, match=message):
        moescope.attach(model, folder.root, **arguments)
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(logits(model), expected)


def test_quantised_experts_are_refused():
    model = tiny_model()
    model.model.layers[1].block_sparse_moe.experts.to(torch.float8_e4m3fn)
    with pytest.raises(MoescopeError, match="layer 1: they are quantised"):
        cached(model, 2)


def test_experts_that_are_not_told_the_choice_are_refused():
    with pytest.raises(MoescopeError, match="not told which of them were chosen"):
        cached(tiny_model("llama4_text"), 2)


def test_the_variables_turn_it_on_and_detach_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CACHE_SIZE", "3")
    model = tiny_model()
    with moescope.attach(model, folder.root):
        logits(model, left_padded([5]))
    (state,) = published(folder)
    status = state.reports.cache
    assert (status.size, status.maximum, status.slot_bytes) == (3, 3, 3 * 3 * 32 * 16 * 4)
    assert state.totals.cache_lookups.tolist() == [10] * 3
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_agent_exports_the_cache_and_predicts_its_misses(folder):
    model = tiny_model()
    with running_agent(folder) as agent, moescope.attach(model, folder.root, cache_size=4) as handle:
        for seed in range(20):
            logits(model, left_padded([8], seed))
        handle.flush()
        eventually(lambda: agent.value("moe_cache_lookups_total") == 20 * 8 * 2 * 3)
        missed = agent.value("moe_cache_misses_total") / (20 * 8 * 2 * 3)
        assert agent.value("moe_cache_hit_ratio") == pytest.approx(1 - missed)
        assert agent.value("moe_cache_predicted_miss_ratio", size="4") == pytest.approx(missed, abs=0.005)
        assert agent.value("moe_cache_predicted_miss_ratio", size="8") == 0
        assert agent.value("moe_cache_size_experts") == agent.value("moe_cache_max_size_experts") == 4
        assert agent.value("moe_cache_resident_bytes") == 4 * 3 * 3 * 32 * 16 * 4
        assert agent.value("moe_cache_loaded_bytes_total") > 0 < agent.value("moe_cache_stall_seconds_total")


@pytest.fixture
def granite():
    """The model, and the ids of some text."""
    text = " ".join(prompt for prompt in read_prompts(PROMPTS) if isinstance(prompt, str))
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt")["input_ids"][0]
    return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16), ids


@pytest.mark.granite
def test_granite_runs_from_its_mapped_checkpoint_with_the_same_logits(granite):
    model, ids = granite
    batch = {"input_ids": ids[None, :12]}
    expected, before = logits(model, batch), resident_bytes()
    cached(model, 4)
    assert torch.equal(logits(model, batch), expected)
    assert before - resident_bytes() > 1000 * MIB


@pytest.mark.granite
@pytest.mark.slow
def test_on_granite_every_size_is_bit_identical(granite):
    model, ids = granite
    batches = [{"input_ids": ids[None, :tokens]} for tokens in (1, 8)]
    expected = [logits(model, batch) for batch in batches]
    cache = cached(model, 1, 32)
    for size in range(1, 33):
        cache.resize(size)
        assert all(torch.equal(logits(model, batch), plain) for batch, plain in zip(batches, expected, strict=True))


@pytest.mark.granite
@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "steps"), [(1, 64), (8, 24), (512, 3)])
def test_on_granite_the_prediction_is_within_half_a_point(granite, tokens, steps):
    model, ids = granite
    measured, predicted = measured_and_predicted(model, cached(model, 16), ids[: tokens * steps].view(steps, 1, tokens))
    print(f"{tokens} tokens a step, {steps} steps: measured {measured:.2%}, predicted {predicted:.2%}")
    assert measured == pytest.approx(predicted, abs=0.005)
