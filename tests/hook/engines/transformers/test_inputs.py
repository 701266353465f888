"""The hook finds a call's tokens and positions however the model is called, and knows what its routers may choose."""

import pytest
import torch
import transformers

import moescope
from moescope.hook.engines.transformers.layers import find_layers
from moescope.hook.engines.transformers.limits import route_limits
from moescope.routing.audit import RouteLimits
from tests.support.models import left_padded, published, tiny_config, tiny_model

LENGTH = 200
TEXT = torch.randint(3, 100, (1, LENGTH), generator=torch.Generator().manual_seed(0))
REPEATED = torch.full((1, LENGTH), 7)
IN_ORDER, ONES = torch.arange(LENGTH)[None], torch.ones(1, LENGTH, dtype=torch.long)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def watched(folder, model, run):
    with moescope.attach(model, folder.root), torch.no_grad():
        run()
    (state,) = published(folder)
    assert not state.reports.error and not state.reports.unavailable
    return state.totals


@pytest.mark.parametrize("ids", [TEXT, REPEATED], ids=["varied", "repeated"])
@pytest.mark.parametrize("inner", [False, True])
def test_vectors_from_the_models_own_embedding_count_as_their_ids(folder, model, ids, inner):
    called = model.model if inner else model
    totals = watched(folder, model, lambda: called(inputs_embeds=model.get_input_embeddings()(ids)))
    assert (totals.distinct[0], totals.inputs[0]) == (len(ids.unique()), LENGTH)


@pytest.mark.parametrize(
    ("ids", "noise", "fewest", "most"),
    [(TEXT, 0.0, 80, len(TEXT.unique())), (REPEATED, 0.0, 1, 1), (REPEATED, 0.02, 1, 8)],
)
def test_other_vectors_are_told_apart_by_their_signatures(folder, model, ids, noise, fewest, most):
    vectors = model.get_input_embeddings().weight[ids]
    vectors = vectors + noise * torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0))

    def run():
        model.get_input_embeddings()(TEXT if ids is REPEATED else REPEATED)  # These are not the call's ids.
        model(inputs_embeds=vectors)

    totals = watched(folder, model, run)
    assert fewest <= totals.distinct[0] <= most and totals.inputs[0] == LENGTH


def test_a_multimodal_model_gives_its_ids_and_its_positions_raise_nothing(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = tiny_config("qwen3_vl_moe_text", rope_parameters=rope)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text.to_dict(), vision_config=vision, image_token_id=120)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    ids = TEXT.clone()
    ids[0, 10:74] = 120
    image = {"pixel_values": torch.randn(256, 24), "image_grid_thw": torch.tensor([[1, 16, 16]])}
    totals = watched(folder, model, lambda: model(ids, mm_token_type_ids=(ids == 120).int(), **image))
    assert (totals.distinct[0], totals.inputs[0]) == (len(ids.unique()), LENGTH)
    assert not totals.positions_invalid.any()


@pytest.mark.parametrize(
    ("arguments", "audited", "invalid"),
    [
        pytest.param({}, 199, 0, id="the model's own"),
        pytest.param({"position_ids": IN_ORDER + 50}, 199, 0, id="shifted"),
        pytest.param({"position_ids": IN_ORDER * 2}, 199, 199, id="doubled"),
        pytest.param({"position_ids": IN_ORDER % 64, "attention_mask": ONES}, 199, 3, id="restarting in a request"),
        pytest.param({"position_ids": IN_ORDER % 64, "use_cache": False}, 196, 0, id="packed"),
        pytest.param(
            {"position_ids": IN_ORDER % 100, "cu_seq_lens_q": torch.tensor([0, 100, 200])}, 198, 0, id="with starts"
        ),
        pytest.param(
            {"position_ids": IN_ORDER % 64, "cu_seq_lens_q": torch.tensor([0, 128, 200])}, 198, 2, id="beside starts"
        ),
        pytest.param({"position_ids": IN_ORDER // 2, "attention_mask": torch.zeros(1, 1, 200, 200)}, 0, 0, id="a tree"),
    ],
)
def test_positions_are_audited_where_the_call_says_what_a_request_is(folder, model, arguments, audited, invalid):
    totals = watched(folder, model, lambda: model(TEXT, **arguments))
    assert (totals.positions_audited[0], totals.positions_invalid[0]) == (audited, invalid)


def test_positions_that_go_wrong_inside_the_model_are_found(folder):
    model = tiny_model()
    rotary = model.model.rotary_emb
    rotary.register_forward_pre_hook(lambda _, args: (args[0], args[1] % 64))
    assert watched(folder, model, lambda: model(TEXT.repeat(2, 1))).positions_invalid[0] == 6


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}], ids=str
)
def test_generating_from_a_padded_batch_raises_nothing(folder, model, options):
    totals = watched(folder, model, lambda: model.generate(**left_padded([9, 3, 6]), max_new_tokens=12, **options))
    assert totals.audited.all() and not totals.invalid.any() and not totals.positions_invalid.any()


def test_verifying_drafts_raises_nothing(folder, model):
    totals = watched(folder, model, lambda: model.generate(TEXT, max_new_tokens=20, prompt_lookup_num_tokens=3))
    assert totals.positions_audited[0] > LENGTH and not totals.positions_invalid.any()


@pytest.mark.parametrize(
    ("family", "changes", "limits"),
    [
        ("mixtral", {}, RouteLimits()),
        ("deepseek_v3", {}, RouteLimits(2, 1)),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, RouteLimits(2, 1)),
        ("deepseek_v2", {"topk_method": "greedy"}, RouteLimits()),
        ("axk2", {}, RouteLimits()),
        ("longcat_flash", {"zero_expert_num": 4, "num_layers": 1, "expert_ffn_hidden_size": 16, "ffn_hidden_size": 16},
         RouteLimits(null_experts=True)),
    ],
)  # fmt: skip
def test_a_routers_limits_are_those_that_it_really_keeps_to(family, changes, limits):
    assert set(route_limits(find_layers(tiny_model(family, **changes)))) == {limits}


def test_a_token_that_leaves_its_groups_is_found(folder):
    model = tiny_model("deepseek_v3")

    def run():
        model.model.layers[2].mlp.gate.topk_group = 2
        for _ in range(8):
            model(TEXT)

    assert (watched(folder, model, run).invalid > 0).tolist() == [False, True]
