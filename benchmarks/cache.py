"""The expert cache on Granite, before and after an agent with default settings grows it, and the cost of prediction."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

import moescope
from moescope.exchange.folder import Folder
from moescope.formats.prompts import read_prompts
from moescope.routing.cache import MissCurve
from moescope.routing.steps import Steps
from tests.support.agent import eventually, running_agent
from tests.support.models import GRANITE

UNDERSIZED = 4
PROMPT_TOKENS, NEW_TOKENS, BATCH = 32, 24, 8
MAX_TOKENS = 10_000


def prediction_ms(layers, experts):
    """CPU time to feed half a second of steps, at 50 steps a second and 32 tokens each."""
    counts = np.random.default_rng(0).multinomial(32 * 8, np.full(experts, 1 / experts), (25, layers)).astype(np.uint8)
    steps = Steps(counts, np.full((25, layers), 32), np.ones(25, int), np.ones(25, int))
    curve, start = MissCurve(layers, experts), time.process_time()
    for _ in range(200):
        curve.feed(steps)
    return (time.process_time() - start) * 1000 / 200


def generate(model, prompts, tokens):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    mask = torch.ones_like(prompts)
    return torch.stack(model.generate(prompts, attention_mask=mask, max_new_tokens=tokens, **options).logits)


def probe(model, prompt):
    """One request's logits, its new tokens per CPU second, and the resident GiB after it."""
    start = time.process_time()
    logits = generate(model, prompt, NEW_TOKENS)
    return logits, len(logits) / (time.process_time() - start), psutil.Process().memory_info().rss / (1 << 30)


def totals(agent, handle, tokens):
    """Misses and lookups, once the agent has caught up with the engine."""
    handle.flush()
    eventually(lambda: (agent.value("moe_tokens_total", layer="0") or 0) >= tokens)
    return np.array([agent.value(f"moe_cache_{name}_total") for name in ("misses", "lookups")])


def verified(agent):
    (engine,) = agent.get("/api/v1/control").json()["engines"]
    return any(entry["outcome"] == "verified" for entry in engine["journal"])


def main():
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    prompts = read_prompts(Path(moescope.__file__).with_name("demo") / "prompts.jsonl")
    text = " ".join(prompt for prompt in prompts if isinstance(prompt, str))
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt")["input_ids"][0]
    size = BATCH * PROMPT_TOKENS
    batches = itertools.cycle(ids[: len(ids) // size * size].view(-1, BATCH, PROMPT_TOKENS))
    prompt = ids[None, -8:]
    generate(model, next(batches), 1)  # Maps in every expert, as serving would.
    plain, speed, memory = probe(model, prompt)
    print("| Granite, bfloat16 | Experts resident | Routes missed | Tokens per CPU second | Resident GiB | Logits |")
    print("|---" * 6 + "|")
    print(f"| No cache | 32 | | {speed:.1f} | {memory:.2f} | |")

    with (
        tempfile.TemporaryDirectory() as home,
        running_agent(folder := Folder(Path(home, "exchange"))) as agent,
        moescope.attach(model, folder.root, cache_size=UNDERSIZED, cache_max=32) as handle,
    ):
        sent = 0

        def row(name):
            nonlocal sent
            before = totals(agent, handle, sent) if sent else 0
            logits, speed, memory = probe(model, prompt)
            sent += prompt.numel() + len(logits) - 1
            misses, lookups = totals(agent, handle, sent) - before
            same = "identical" if torch.equal(logits, plain) else "DIFFERENT"
            print(f"| {name} | {handle.cache.size} | {misses / lookups:.1%} | {speed:.1f} | {memory:.2f} | {same} |")

        row("Undersized")
        while not (done := verified(agent)) and sent < MAX_TOKENS:
            generate(model, next(batches), 1)
            sent += size
        row(f"Grown and verified by the agent, in {sent:,} tokens" if done else "NOT VERIFIED")

    costs = ", ".join(f"{prediction_ms(*shape):.2f} ms at {shape[0]} x {shape[1]}" for shape in ((24, 32), (61, 256)))
    print(f"\nPredicting the misses of 25 steps at every size takes {costs}.")


if __name__ == "__main__":
    main()
