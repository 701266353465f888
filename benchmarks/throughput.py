"""What the hook takes off real Granite's tokens per second in transformers. benchmarks/paired.py has the method."""

import argparse
import tempfile
from functools import partial

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import moescope
from benchmarks.paired import HEADING, Switch, compare
from moescope.exchange.folder import Folder
from tests.support.models import GRANITE, published


def generate(model, switch, prompts, parity):
    texts, cache = torch.tensor(prompts), DynamicCache(config=model.config)

    def step():
        nonlocal texts
        logits = model(input_ids=texts[:, -1:], attention_mask=torch.ones_like(texts), cache=cache).logits
        texts = torch.cat([texts, logits.argmax(-1)], 1)
        return texts.tolist()

    return switch.timed(step, parity)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of measuring")
    seconds = parser.parse_args().seconds
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, torch.no_grad():
        with moescope.attach(model, folder):
            switch = Switch((module, "forward") for module in model.modules() if "forward" in vars(module))
            print(HEADING)
            for batch in (1, 8):
                print(compare(partial(generate, model, switch), batch, seconds / 2), flush=True)
        (state,) = published(Folder.at(folder))
        assert not state.reports.error and state.totals.sampled.all()


if __name__ == "__main__":
    main()
