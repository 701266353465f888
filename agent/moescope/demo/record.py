"""`python -m moescope.demo.record` makes the demo's checks, and its two traces, from real Granite."""

from __future__ import annotations

from typing import get_args

from moescope.demo import files
from moescope.demo.damage import damaged
from moescope.demo.fault import Kind
from moescope.formats import write_trace
from moescope.formats.check import write_check
from moescope.formats.prompts import read_prompts
from moescope.hook.engines.transformers.layers import find_layers
from moescope.offline.check import run_check
from moescope.offline.pretrained import encode, load_pretrained
from moescope.offline.record import Tracer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_MAX_TOKENS = 2048  # as `moescope record` cuts prompts


def main() -> None:
    model, tokenizer = load_pretrained(GRANITE, device="cpu")
    stack, tracer = find_layers(model), Tracer(model)
    for kind in (None, *get_args(Kind)):
        with damaged(stack, kind):
            write_check(files.check_file(kind), run_check(model, tokenizer))
    prompts = [encode(tokenizer, prompt, _MAX_TOKENS) for prompt in read_prompts(files.PROMPTS)]
    write_trace(files.HEALTHY_TRACE, tracer.model, map(tracer.routes, prompts))
    with damaged(stack, "expert"):
        write_trace(files.BROKEN_EXPERT_TRACE, tracer.model, map(tracer.routes, prompts))


if __name__ == "__main__":
    main()
