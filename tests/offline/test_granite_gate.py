import pytest
import torch

from moescope.formats import write_trace
from moescope.formats.prompts import read_prompts
from moescope.offline.pretrained import encode, load_pretrained
from moescope.offline.record import Tracer
from tests.support.commands import DEMO, moescope
from tests.support.model_faults import Damage, fp8, rounded
from tests.support.models import GRANITE


def permuted(weight):
    return weight[torch.randperm(len(weight), generator=torch.Generator().manual_seed(0))]


# A change to every expert, and the condition that the gate fails on.
QUICK = {"8 bits": (rounded(8), None), "permuted": (permuted, "model_broken")}
# One prompt is too noisy to tell 4 bits from 3.
FULL = QUICK | {"FP8": (fp8, None), "4 bits": (rounded(4), None), "3 bits": (rounded(3), "model_suspect")}


@pytest.mark.granite
@pytest.mark.parametrize(("prompts", "changes"), [(1, QUICK), pytest.param(48, FULL, marks=pytest.mark.slow)])
def test_the_gate_passes_rounded_experts_and_fails_harmed_ones(tmp_path, prompts, changes):
    model, tokenizer = load_pretrained(GRANITE, "bfloat16", "cpu")
    inputs = [encode(tokenizer, prompt, 512) for prompt in read_prompts(DEMO.with_name("prompts.jsonl"))[:prompts]]

    def recorded(name):
        tracer = Tracer(model)
        write_trace(tmp_path / name, tracer.model, map(tracer.routes, inputs))
        return tmp_path / name

    gate = "--baseline", recorded("original"), "--fail-on", "warning", "--require-perplexity"
    for name, (change, condition) in changes.items():
        with Damage(model) as damage:
            damage.experts(change)
            result = moescope("report", recorded(name), *gate)
        assert result.status == bool(condition), (name, result.err)
        assert condition in result.err if condition else "info: model_changed" in result.out
