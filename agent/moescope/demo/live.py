"""Runs a real model on the packaged prompts in a loop."""

from __future__ import annotations

import itertools
import threading

import moescope
from moescope.control.loop import ControlLoop
from moescope.demo.checks import DemoChecks
from moescope.demo.fault import Fault, Kind, note
from moescope.demo.files import PROMPTS
from moescope.formats.prompts import read_prompts
from moescope.offline.pretrained import encode, load_pretrained
from moescope.routing.check import Check

_PROMPT_TOKENS = 256
_NEW_TOKENS = 4


def play(name: str, control: ControlLoop, fault: Fault, stop: threading.Event) -> None:
    model, tokenizer = load_pretrained(name)
    import torch  # After loading, which says what to install.

    from moescope.demo.damage import damaged
    from moescope.hook.engines.transformers.layers import find_layers
    from moescope.offline.check import run_check

    stack = find_layers(model)
    prompts = [tokens for own in read_prompts(PROMPTS) if (tokens := encode(tokenizer, own, _PROMPT_TOKENS))]

    def check(kind: Kind | None) -> Check:
        with damaged(stack, kind):
            return run_check(model, tokenizer)

    checks = DemoChecks(control, check)
    with moescope.attach(model, control.monitor.folder.root) as handle, torch.no_grad():
        for prompt in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(prompts)):
            ids = torch.tensor([prompt], device=model.device)
            kind = fault.current
            handle.hook.recorder.reports.note = note(kind, stack.model)
            with damaged(stack, kind):
                model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False)
            checks.follow(kind)
