"""What steering does to real Granite: the closed loop, under a real agent with `--auto tau,bias`, and its cost.

    python -m benchmarks.quality [manual] [tau] [bias] [code] [prose] [memorised] [--bias-file FILE]

The last three measure the bias that `bias` found. All of it takes about seven minutes on one core.
"""

import argparse
import contextlib
import importlib.util
import itertools
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import moescope
from moescope.exchange.folder import Folder
from moescope.formats.bias import bias_from, read_bias_file, write_bias_file
from moescope.formats.prompts import read_prompts
from moescope.offline.evaluate import Evaluator
from moescope.offline.pretrained import encode, load_pretrained
from moescope.routing.tuning import Tuning
from tests.support.agent import eventually, running_agent
from tests.support.control import rebalance, scale_routers, serving
from tests.support.models import GRANITE

ROOT = Path(__file__).parents[1]
TOKENS = 256  # of a prompt
PROSE = (0, 3, 5, 8, 11, 12, 17, 20, 23, 27, 29, 32, 36, 39)  # among the demo's prompts


def corpora(tokenizer):
    """Token ids of prompts, by kind. No file gives both traffic and unseen code."""
    packages = [Path(importlib.util.find_spec(name).origin).parent for name in ("httpx", "psutil", "rich", "uvicorn")]
    sources = [path.read_text() for package in packages for path in sorted(package.glob("*.py"))]
    code = [encode(tokenizer, text[3000:7000], TOKENS) for text in sources if len(text) > 8000]
    demo = read_prompts(ROOT / "agent/moescope/demo/prompts.jsonl")
    licence = encode(tokenizer, " ".join((ROOT / "LICENSE").read_text().split()), 4 * TOKENS)
    return {
        "traffic": code[::2],
        "code": code[1::2][:16],
        "prose": [encode(tokenizer, demo[at], TOKENS) for at in PROSE],
        "memorised": np.reshape(licence, (4, -1)).tolist(),
    }


@contextlib.contextmanager
def watched(model, *arguments):
    with tempfile.TemporaryDirectory() as place:
        folder = Folder(Path(place))
        with running_agent(folder, *arguments) as agent, moescope.attach(model, folder.root):
            eventually(lambda: agent.value("moe_action_pending") == 0)
            yield agent, folder


def journal(agent, outcome):
    (engine,) = agent.get("/api/v1/control").json()["engines"]
    return [entry["text"] for entry in reversed(engine["journal"]) if entry["outcome"] == outcome]


@torch.no_grad()
def serve(model, traffic, until):
    """Prefills prompts until the check holds. Returns the tokens and the seconds that it took."""
    tokens, started = 0, time.monotonic()
    while not until():
        if tokens > 40_000:
            raise SystemExit("the loop did not close")
        model(torch.tensor([next(traffic)]), use_cache=False, logits_to_keep=1)
        tokens += TOKENS
    return f"{tokens:,} tokens, {time.monotonic() - started:.0f} s"


@torch.no_grad()
def perplexity(model, prompts):
    losses = [float(model(ids, labels=ids).loss) for ids in (torch.tensor([prompt]) for prompt in prompts)]
    return math.exp(np.average(losses, weights=[len(prompt) - 1 for prompt in prompts]))


def manual(model):
    @torch.no_grad()
    def step():
        return time.monotonic(), model(torch.tensor([[589]])).logits

    plain = step()[1]
    with watched(model) as (_, folder), serving(step) as steps:
        for arguments, same in ((("--tau", 0.95), False), (("--reset",), True)):
            started, served = time.monotonic(), len(steps)
            rebalance("--dir", folder.root, *arguments).check_returncode()
            time.sleep(1)
            first = next(at for at, logits in steps[served:] if torch.equal(logits, plain) == same)
            outputs = "the original outputs, bit for bit" if same else "new outputs"
            print(f"| `rebalance {' '.join(map(str, arguments))}` to {outputs} | {first - started:.2f} s |")


def tau(model, texts):
    traffic, unseen = itertools.cycle(texts["traffic"]), texts["prose"][:8]
    healthy = perplexity(model, unseen)
    with watched(model, "--auto", "tau,bias") as (agent, _):
        serve(model, traffic, lambda: agent.value("moe_baseline_ready"))
        scale_routers(model, 2)
        took = serve(model, traffic, lambda: journal(agent, "applied"))
        print(f"| From doubled router weights to a change | {took}: {journal(agent, 'applied')[0]} |")
        took = serve(model, traffic, lambda: journal(agent, "verified") or journal(agent, "rolled_back"))
        print(f"| From there to its check | {took}: {' '.join(journal(agent, 'verified')) or 'rolled back'} |")
        mended = perplexity(model, unseen)
    faulty = perplexity(model, unseen)
    scale_routers(model, 0.5)
    back = (faulty - mended) / (faulty - healthy)
    print(f"| Perplexity, prose | {healthy:.2f} healthy, {faulty:.2f} doubled, {mended:.2f} mended: {back:.1%} back |")


def bias(model, texts, path):
    with watched(model, "--auto", "tau,bias", "--profile", "fixed") as (agent, _):
        took = serve(
            model,
            itertools.cycle(texts["traffic"]),
            lambda: (
                agent.value("moe_controller_at_budget") and any("bias" in text for text in journal(agent, "stopped"))
            ),
        )
        for outcome in ("applied", "verified", "rolled_back", "stopped"):
            for text in journal(agent, outcome):
                print(f"| Fixed profile on code, {outcome} | {text} |")
        print(f"| From the start to the budget | {took} |")
        write_bias_file(path, agent.get("/api/v1/control/bias").json())


def cost(model, kind, prompts, path):
    with contextlib.closing(Evaluator(model)) as evaluator:
        tuning = Tuning(evaluator.model.layers, bias=bias_from(read_bias_file(path), evaluator.model))
        plain, biased = evaluator.compare([tuning], prompts)
    print(
        f"| That bias on other text: {kind}, {biased['tokens']:,} tokens | "
        f"ELBI {plain['elbi']:.3f} to {biased['elbi']:.3f}, "
        f"perplexity {plain['perplexity']:.3f} to {biased['perplexity']:.3f} "
        f"({biased['cost']:+.2%} ± {biased['error']:.2%}), "
        f"divergence {biased['divergence']:.4f} nats, weight moved {biased['moved']:.1%} |"
    )


def main():
    parts = ["manual", "tau", "bias", "code", "prose", "memorised"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--bias-file", type=Path, help="where `bias` saves its result, and the others read it")
    options = parser.parse_args()
    model, tokenizer = load_pretrained(GRANITE, device="cpu")
    texts = corpora(tokenizer)
    print("| Granite in transformers | Result |\n|---|---|")
    with tempfile.TemporaryDirectory() as place:
        path = options.bias_file or Path(place) / "bias.json"
        for part in options.parts:
            if part == "manual":
                manual(model)
            elif part == "tau":
                tau(model, texts)
            elif part == "bias":
                bias(model, texts, path)
            else:
                cost(model, part, texts[part], path)


if __name__ == "__main__":
    main()
