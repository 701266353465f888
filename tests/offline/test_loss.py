import numpy as np
import pytest
import torch

from moescope.formats.trace import NO_LOSS
from moescope.offline import loss
from moescope.offline.record import Tracer
from tests.support.models import chosen_ids, tiny_model

FAMILIES = "mixtral qwen2_moe qwen3_moe olmoe deepseek_v3 gpt_oss granitemoe phimoe glm4_moe jamba".split()  # noqa: SIM905
PROMPT = list(range(3, 40))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_the_models_own_from_one_pass_and_a_few_logits_at_a_time(monkeypatch, family):
    model, inputs = (
        tiny_model(family, **{"logits_scaling": 6.0} if family == "granitemoe" else {}),
        torch.tensor([PROMPT]),
    )
    expected = -model(inputs).logits[0, :-1].log_softmax(1)[range(36), PROMPT[1:]].detach().numpy()
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 10 * 128)
    rows = []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    with chosen_ids(model) as calls:
        found = Tracer(model).routes(PROMPT).next_token_loss
    assert found == pytest.approx([*expected, NO_LOSS], abs=1e-5)
    assert rows == [10, 10, 10, 6]
    assert {len(passes) for passes in calls.values()} == {1}
    assert "forward" not in vars(model.model)


def test_an_answer_has_no_loss_and_leaves_the_prompts_as_it_is():
    tracer = Tracer(tiny_model())
    plain, answered = tracer.routes(PROMPT), tracer.routes(PROMPT, 6)
    assert answered.next_token_loss == pytest.approx([*plain.next_token_loss, *[NO_LOSS] * 6], abs=1e-5)
    assert answered.prompt_digest == plain.prompt_digest


def test_a_prompt_of_one_token_has_no_loss():
    assert Tracer(tiny_model()).routes([5]).next_token_loss.tolist() == [NO_LOSS]


def test_a_model_without_a_head_is_recorded_without_a_loss():
    model = tiny_model()
    bare = Tracer(model.model).routes(PROMPT)
    assert bare.next_token_loss is None
    assert np.array_equal(bare.ids, Tracer(model).routes(PROMPT).ids)


def test_a_forward_that_another_library_set_is_put_back():
    model = tiny_model()
    model.model.forward = own = model.model.forward
    Tracer(model).routes(PROMPT)
    assert vars(model.model)["forward"] is own
