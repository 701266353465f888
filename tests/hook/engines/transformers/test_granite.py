import numpy as np
import pytest
import torch
import transformers

import moescope
from tests.support.agent import eventually, matrix, running_agent
from tests.support.models import GRANITE, chosen_ids, count, generation_masks
from tests.support.prometheus import prometheus, scrape_job

PROMPTS = ["def is_even(n):", "The three primary colours, as a child first learns them at school, are", "Bonjour"]


@pytest.mark.granite
def test_prometheus_scrapes_exact_counts_and_the_logits_are_identical(folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    batch = transformers.AutoTokenizer.from_pretrained(GRANITE, padding_side="left")(
        PROMPTS, padding=True, return_tensors="pt"
    )
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    # One row ends early, on its own second token.
    options["eos_token_id"] = int(model.generate(**batch, **options | {"max_new_tokens": 2}).sequences[1, -1])
    with chosen_ids(model) as calls:
        plain = model.generate(**batch, **options)
    masks = generation_masks(batch["attention_mask"], plain.sequences, options["eos_token_id"])
    assert not masks[0].all() and not masks[-1].all()

    with running_agent(folder) as agent, moescope.attach(model, folder.root):
        jobs = [scrape_job("moescope", agent.url), scrape_job("moescope-experts", agent.url, "/metrics/experts")]
        with prometheus(tmp_path, jobs) as query:
            watched = model.generate(**batch, **options)
            assert torch.equal(torch.stack(watched.logits), torch.stack(plain.logits))
            expected = count(calls, masks, 32)
            eventually(lambda: np.array_equal(matrix(query(f'moe_expert_routes_total{{model="{GRANITE}"}}')), expected))
            assert 2.5 < eventually(lambda: query("avg(moe_router_entropy_nats)"))[0][1] < 3.4
