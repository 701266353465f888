import copy
import gc
import io
import logging
import shutil
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers

import moescope
from moescope.errors import MoescopeError
from moescope.routing.measures import Measures
from tests.support.agent import eventually
from tests.support.models import chosen_ids, count, generation_masks, left_padded, published, tiny_model

FAMILIES = "mixtral qwen2_moe qwen3_moe olmoe deepseek_v3 gpt_oss granitemoe phimoe glm4_moe jamba llama4_text".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_are_exact_and_logits_identical(family, folder):
    model, batch = tiny_model(family), left_padded([9, 3, 6])
    with chosen_ids(model) as calls:
        plain = model(**batch).logits
    with moescope.attach(model, folder.root):
        assert torch.equal(model(**batch).logits, plain)
    (state,) = published(folder)
    assert not state.reports.error
    assert state.identity.model.layers == tuple(calls)
    assert state.identity.model.top_k == 2
    np.testing.assert_array_equal(state.totals.counts, count(calls, [batch["attention_mask"]], 8))
    assert (state.totals.tokens == 18).all()
    assert (state.totals.sampled == 18).all()


def test_every_one_of_a_run_of_equal_short_prompts_is_sampled(folder):
    model = tiny_model("mixtral")
    with moescope.attach(model, folder.root):
        for _ in range(12):
            model(**left_padded([20]))
    assert (published(folder)[0].totals.sampled == 12 * 20).all()


@pytest.mark.parametrize(("family", "score"), [("mixtral", torch.exp), ("deepseek_v3", torch.sigmoid)])
def test_entropy_follows_the_routers_own_scoring(family, score, folder):
    model, logits = tiny_model(family), []
    model.model.layers[-1].mlp.gate.register_forward_hook(lambda *call: logits.append(call[2][0]))
    with moescope.attach(model, folder.root):
        model(**left_padded([40]))
    shares = score(logits[0]) / score(logits[0]).sum(-1, keepdim=True)
    expected = float(-(shares * shares.log()).sum(-1).mean())
    (state,) = published(folder)
    assert Measures.of(state.totals, 2).router_entropy[-1] == pytest.approx(expected, 1e-5)
    assert state.identity.model.corrected == (family == "deepseek_v3")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_leaves_out_padding_and_finished_rows(cache, folder):
    model, batch = tiny_model(), left_padded([9, 3, 6])
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    eos = int(model.generate(**batch, **options)[1, 11])
    with chosen_ids(model) as calls:
        plain = model.generate(**batch, **options, eos_token_id=eos)
    masks = generation_masks(batch["attention_mask"], plain, eos)
    assert not masks[-1].all()
    with moescope.attach(model, folder.root):
        assert torch.equal(model.generate(**batch, **options, eos_token_id=eos), plain)
    (state,) = published(folder)
    np.testing.assert_array_equal(state.totals.counts, count(calls, masks, 8))
    assert state.totals.phase_tokens[0].tolist() == [18, sum(mask.sum() for mask in masks[1:]), 0]
    assert state.totals.step_buckets.sum(axis=1).tolist() == [1, len(masks) - 1, 0]


def test_a_router_that_hands_out_probabilities_gets_their_entropy(folder):
    sizes = {"vocab_size": 128, "vocab_size_per_layer_input": 128, "hidden_size": 32, "intermediate_size": 16}
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}
    config = transformers.Gemma4TextConfig(num_hidden_layers=2, initializer_range=1.0, **sizes, **experts)
    model, shares = transformers.Gemma4TextModel(config).eval(), []
    model.layers[-1].router.register_forward_hook(lambda *call: shares.append(call[2][0]))
    with moescope.attach(model, folder.root):
        model(**left_padded([40]))
    expected = float(torch.special.entr(shares[0]).sum(-1).mean())
    assert Measures.of(published(folder)[0].totals, 2).router_entropy[-1] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("top_k", [1, 2])
def test_withheld_ids_are_exact_where_logits_tie_and_entropy_is_that_of_the_logits(top_k, folder):
    model, batch, logits = tiny_model("llama4_text", num_experts_per_tok=top_k).bfloat16(), left_padded([60]), []
    router = model.model.layers[-1].feed_forward.router
    router.weight[3:] = router.weight[3]
    router.register_forward_hook(lambda *call: logits.append(call[2][1].float()))
    with chosen_ids(model) as calls, moescope.attach(model, folder.root):
        model(**batch)
    (state,) = published(folder)
    np.testing.assert_array_equal(state.totals.counts, count(calls, [batch["attention_mask"]], 8))
    expected = float(torch.distributions.Categorical(logits[0].sigmoid()).entropy().mean())
    assert Measures.of(state.totals, top_k).router_entropy[-1] == pytest.approx(expected, 1e-4)


def test_blocks_that_a_kernel_has_replaced_are_reported_as_unseen(folder):
    model = tiny_model("llama4_text")
    for layer in model.model.layers:
        layer.feed_forward.forward = lambda states: (states, None)
    with moescope.attach(model, folder.root):
        model(**left_padded([4]))
    assert published(folder)[0].reports.unseen.layers == (0, 1, 2)


def test_continuous_batching_counts_only_the_requests_tokens(folder):
    model = tiny_model("mixtral")
    with moescope.attach(model, folder.root):
        model.generate_batch(
            [[5, 6, 7, 8], [9, 10, 11]],
            generation_config=transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1, do_sample=False),
            continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
            progress_bar=False,
        )
    assert published(folder)[0].totals.phase_tokens[0].tolist() == [7, 8, 0]


def test_right_padding_and_embeddings_are_counted_like_ids(folder):
    model, batch = tiny_model(), {name: values.flip(1) for name, values in left_padded([9, 3]).items()}
    with chosen_ids(model) as calls, moescope.attach(model, folder.root):
        model(inputs_embeds=model.get_input_embeddings()(batch["input_ids"]), attention_mask=batch["attention_mask"])
    np.testing.assert_array_equal(published(folder)[0].totals.counts, count(calls, [batch["attention_mask"]], 8))


def test_beam_search_counts_every_beam(folder):
    model = tiny_model()
    with moescope.attach(model, folder.root):
        model.generate(**left_padded([4, 2]), max_new_tokens=3, min_new_tokens=3, num_beams=2)
    assert (published(folder)[0].totals.tokens == 2 * 6 + 2 * 4).all()


def test_a_batch_larger_than_any_before_sums_to_tokens_times_k(folder):
    model = tiny_model()
    with moescope.attach(model, folder.root):
        model(**left_padded([2]))
        model(**left_padded([512] * 39 + [100]))
    assert (published(folder)[0].totals.counts.sum(axis=1) == (2 + 512 * 39 + 100) * 2).all()


@pytest.mark.parametrize(("family", "experts"), [("granitemoe", "batched_mm"), ("llama4_text", "eager")])
def test_a_compiled_model_is_counted_in_one_graph(family, experts, folder):
    model, batches = tiny_model(family), [left_padded([5, 2]), left_padded([5, 4], seed=1)]
    model.set_experts_implementation(experts)
    with chosen_ids(model) as calls:
        for batch in batches:
            model(**batch)
    with moescope.attach(model, folder.root):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for batch in batches:
            compiled(**batch)
    (state,) = published(folder)
    np.testing.assert_array_equal(state.totals.counts, count(calls, [b["attention_mask"] for b in batches], 8))
    assert state.totals.sampled.all()


def test_a_model_that_compiles_with_graph_breaks_is_counted(folder):
    model, batch = tiny_model("mixtral", num_hidden_layers=2), left_padded([5, 2])
    model.set_experts_implementation("batched_mm")
    with chosen_ids(model) as calls:
        plain = model.generate(**batch, min_new_tokens=2, max_new_tokens=2)
    with moescope.attach(model, folder.root, cache_size=2):  # Each cached layer breaks the graph.
        model.forward = torch.compile(model.forward, backend="eager")
        assert torch.equal(model.generate(**batch, min_new_tokens=2, max_new_tokens=2), plain)
    torch.compiler.reset()
    masks = [batch["attention_mask"], torch.ones(2)]
    np.testing.assert_array_equal(published(folder)[0].totals.counts, count(calls, masks, 8))


def test_threads_that_share_a_model_lose_no_count(folder):
    model = tiny_model()
    threads = [threading.Thread(target=lambda n=n: [model(**left_padded([n, 2])) for _ in range(20)]) for n in (3, 7)]
    with moescope.attach(model, folder.root):
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (published(folder)[0].totals.tokens == 20 * (5 + 9)).all()


def test_a_repeated_token_shows_as_little_variety(folder):
    model = tiny_model()
    with moescope.attach(model, folder.root):
        for _ in range(10):
            model(torch.full((1, 20), 7))
    totals = published(folder)[0].totals
    assert (totals.distinct[0], totals.inputs[0]) == (1, 200)


def test_nan_logits_are_counted_in_their_layer(folder):
    model = tiny_model()
    model.model.layers[2].block_sparse_moe.router.weight[3] = torch.nan
    with moescope.attach(model, folder.root):
        model(**left_padded([5, 2]))
    assert published(folder)[0].totals.nonfinite.tolist() == [0, 0, 7]


@pytest.mark.parametrize(("family", "message"), [("llama", "no Mixture-of-Experts"), ("jetmoe", "not supported")])
def test_dense_and_unsupported_models_get_a_clear_error(family, message, folder):
    with pytest.raises(MoescopeError, match=message):
        moescope.attach(tiny_model(family), folder.root)


def test_detach_restores_the_model_and_attaching_twice_counts_once(folder):
    model = tiny_model()
    before = [set(vars(module)) for module in model.modules()]
    handle = moescope.attach(model, folder.root)
    assert moescope.attach(model, folder.root) is handle
    model(**left_padded([4]))
    handle.detach()
    assert [set(vars(module)) for module in model.modules()] == before
    model(**left_padded([4]))
    assert [state.totals.tokens[0] for state in published(folder)] == [4]


def test_copies_of_a_watched_model_use_their_own_weights_and_are_not_counted(folder):
    model, batch = tiny_model(), left_padded([4])
    with moescope.attach(model, folder.root):
        torch.save(model, saved := io.BytesIO())
        twins = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
        expected = model(**batch).logits
        for weight in model.parameters():
            weight.zero_()
        assert all(torch.equal(twin(**batch).logits, expected) for twin in twins)
    assert published(folder)[0].totals.tokens[0] == 4


def test_the_hook_does_not_keep_a_model_alive(folder):
    model = tiny_model()
    moescope.attach(model, folder.root)
    model(**left_padded([4]))
    gone = weakref.ref(model.model)
    del model
    gc.collect()
    assert gone() is None
    eventually(lambda: any(folder.has_ended(state.instance) for state in published(folder)))
    assert published(folder)[0].totals.tokens[0] == 4


def test_a_data_parallel_replica_runs_itself(folder):
    model = tiny_model()
    with moescope.attach(model, folder.root):
        for module in model.modules():
            replica = module._replicate_for_data_parallel()
            assert replica.forward.__self__ is replica


def test_an_exported_graph_has_nothing_of_the_hook(folder):
    model = tiny_model()
    model.set_experts_implementation("batched_mm")
    with moescope.attach(model, folder.root):
        exported = torch.export.export(model, (left_padded([4])["input_ids"],), {"use_cache": False}, strict=False)
    assert not [node for node in exported.graph.nodes if "moescope" in str(node.target)]


def test_attaching_leaves_the_random_state_alone(folder):
    model = tiny_model("phimoe").train()
    before = torch.get_rng_state()
    moescope.attach(model, folder.root).detach()
    assert torch.equal(torch.get_rng_state(), before)


def test_the_routers_fingerprint_follows_their_weights_and_not_their_type(folder):
    models = [tiny_model().bfloat16(), tiny_model().bfloat16().float(), tiny_model(seed=1)]
    for model in models:
        moescope.attach(model, folder.root).detach()
    first, widened, other = (state.identity.model.router_fingerprint for state in published(folder))
    assert first == widened != other


def test_activation_ratios_count_the_parameters_that_a_token_uses(folder):
    model = tiny_model("mixtral")
    moescope.attach(model, folder.root).detach()
    total, routed, table = model.num_parameters(), 3 * 8 * 3 * 32 * 16, 128 * 32
    active = total - routed * 6 / 8
    assert published(folder)[0].identity.model.activation_ratios() == pytest.approx(
        {"routed": routed / 4 / total, "active": active / total, "flops": (active - table) / (total - table)}
    )


def test_a_missing_folder_never_fails_a_pass_and_loses_no_count(folder, caplog):
    model = tiny_model()
    with moescope.attach(model, folder.root) as handle, caplog.at_level(logging.WARNING):
        handle.flush()
        with handle.hook.recorder._publisher._busy:
            shutil.rmtree(folder.root)
            folder.root.touch()
        for _ in range(3):
            model(**left_padded([4]))
            handle.flush()
        folder.root.unlink()
    assert published(folder)[0].totals.tokens[0] == 12
    assert caplog.text.count("cannot write") == 1


def test_an_error_in_the_hook_stops_recording_and_not_the_model(folder, monkeypatch):
    model, batch = tiny_model(), left_padded([4])
    with moescope.attach(model, folder.root):
        expected = model(**batch).logits
        monkeypatch.setattr("moescope.hook.recording.counting.RouteCounter.whole", lambda *_: 1 / 0)
        assert torch.equal(model(**batch).logits, expected)
        monkeypatch.undo()
        model(**batch)
    (state,) = published(folder)
    assert state.totals.tokens[0] == 4
    assert "ZeroDivisionError" in state.reports.error


def transformed(name, model):
    """The result of a pass under one of torch.func's transforms."""
    states, mask = torch.randn(2, 1, 4, 32, generator=torch.Generator().manual_seed(0)), torch.ones(1, 4)

    def total(states, weights):
        arguments = {"inputs_embeds": states, "attention_mask": mask, "use_cache": False}
        return torch.func.functional_call(model, weights, (), arguments).logits.sum()

    if name == "grad":
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.cat([part.flatten() for part in torch.func.grad(total, 1)(states[0], weights).values()])
    if name == "jvp":
        return torch.func.jvp(lambda states: total(states, {}), (states[0],), (states[1],))[1]
    return torch.func.vmap(lambda states: total(states, {}))(states)


@pytest.mark.filterwarnings("ignore:.*(batching rule|torch.jit.script)")
@pytest.mark.parametrize("cache_size", [None, 2])
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_a_pass_under_torch_func_is_unchanged_and_recording_goes_on(transform, cache_size, folder):
    model = tiny_model("mixtral", attn_implementation="eager")
    model.set_experts_implementation("batched_mm")
    expected = transformed(transform, model)
    with moescope.attach(model, folder.root, cache_size=cache_size):
        assert torch.equal(transformed(transform, model), expected)
        model(**left_padded([5]))
    (state,) = published(folder)
    assert (state.reports.error, state.totals.tokens[0]) == (None, 5)
