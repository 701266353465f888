"""Real Granite under the hook, with a real agent to judge it, and faults in the model itself."""

import contextlib
import itertools
from pydoc_data.topics import topics

import torch
import transformers

import moescope
from tests.support.agent import eventually
from tests.support.models import GRANITE

PROMPT_TOKENS = 512


class LiveGranite:
    """With `layers`, only the first ones run. They route exactly as they do in the whole model."""

    def __init__(self, agent, folder, layers=24, dtype=torch.float32):
        self.agent, self.tokens = agent, 0
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        self.model = transformers.AutoModel.from_pretrained(GRANITE, num_hidden_layers=layers, dtype=dtype).eval()
        self.routers = [layer.block_sparse_moe.router for layer in self.model.layers]
        self.handle = moescope.attach(self.model, folder.root)
        self._prose = itertools.cycle(text[:6000] for _, text in sorted(topics.items()) if len(text) > 3500)

    def ask(self, text=None, tokens=PROMPT_TOKENS):
        """One request, of Python's reference manual by default. Returns the warnings and worse, once it is judged."""
        ids = self.tokenizer(text or next(self._prose), return_tensors="pt", verbose=False).input_ids[:, :tokens]
        with torch.no_grad():
            self.model(ids, use_cache=False)
        self.handle.flush()
        self.tokens += ids.numel()
        eventually(lambda: self.agent.value("moe_tokens_total", layer="0") == self.tokens)
        held = [labels for labels, value in self.agent.series("moe_condition") if value]
        return {labels["condition"] for labels in held if labels["severity"] != "info"}

    def tokens_until(self, reached, limit=4096):
        """Tokens of prose until `reached(conditions)`, or None if `limit` is not enough."""
        start = self.tokens
        while self.tokens - start < limit:
            if reached(self.ask()):
                return self.tokens - start
        return None

    @contextlib.contextmanager
    def scaled(self, factor, layers=slice(None)):
        """The router weights times `factor`, which may be 0 or NaN."""
        weights = [router.weight.data for router in self.routers[layers]]
        originals = [weight.clone() for weight in weights]
        for weight in weights:
            weight *= factor
        yield
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)

    @contextlib.contextmanager
    def permuted(self):
        """Every slot holds its neighbour's weights, as after a rebalance that went wrong."""
        weights = [own.data for layer in self.model.layers for own in layer.block_sparse_moe.experts.parameters()]
        for weight in weights:
            weight.copy_(weight.roll(1, 0))
        yield
        for weight in weights:
            weight.copy_(weight.roll(-1, 0))
