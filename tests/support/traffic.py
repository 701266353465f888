"""Synthetic routing with the correlations of real traffic, faults to put into any routing, and a way to judge it."""

from dataclasses import replace

import numpy as np

from moescope.health.judge import Judge
from moescope.routing.agreement import LAYERS, TokenTable
from moescope.routing.model import Model
from moescope.routing.tally import Tally
from moescope.routing.variety import Variety
from moescope.settings.conditions import ConditionSettings


class Stream:
    """Routed tokens: ids [T, L, k], and where known the router entropy [T, L] and the input tokens [T]."""

    def __init__(self, ids, experts, entropy=None, inputs=None):
        self.ids, self.experts, self.entropy, self.inputs = ids, experts, entropy, inputs

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, part):
        entropy, inputs = (None if known is None else known[part] for known in (self.entropy, self.inputs))
        return Stream(self.ids[part], self.experts, entropy, inputs)

    def __add__(self, other):
        return joined([self, other])

    @property
    def model(self):
        return Model("synthetic", tuple(range(self.ids.shape[1])), self.experts, self.ids.shape[2])

    def routed(self, ids):
        return Stream(ids, self.experts, self.entropy, self.inputs)

    def as_trace(self):
        return Stream(self.ids, self.experts)

    def tally(self):
        return next(self.blocks(len(self)))

    def blocks(self, size):
        """Entropy is sampled as the hook does it, from one token in eight. NaN stands for NaN logits."""
        _, layers, _ = self.ids.shape
        blank, bins = Tally.zeros(layers, self.experts), self.experts + 1
        firsts = None if self.inputs is None else Variety().firsts(self.inputs)
        table = TokenTable(min(layers, LAYERS), self.ids.shape[2])
        for start in range(0, len(self), size):
            ids = self.ids[start : start + size]
            counts = np.bincount((ids + 1 + np.arange(layers)[:, None] * bins).ravel(), minlength=layers * bins)
            tokens = (ids >= 0).any(axis=2).sum(axis=0).astype(float)
            sums = {"counts": counts.reshape(layers, bins)[:, 1:], "tokens": tokens}
            if firsts is not None:
                sums.update(distinct=firsts[start : start + size].sum() * (tokens > 0), inputs=tokens)
                agreement = table.compare(self.inputs[start : start + size], ids[:, :LAYERS])
                sums["compared"], sums["kept"] = np.pad(
                    np.sum(agreement, axis=1), ((0, 0), (0, max(layers - LAYERS, 0)))
                )
            if self.entropy is not None:
                sample = self.entropy[start + -start % 8 : start + size : 8]
                finite = np.isfinite(sample).sum(axis=0)
                sums.update(entropy=8 * np.nansum(sample, axis=0), entropy_weight=8.0 * finite)
                sums.update(sampled=np.full(layers, len(sample)), nonfinite=len(sample) - finite)
            yield replace(blank, **sums)


def joined(streams):
    ids, entropy, inputs = (
        None if any(part is None for part in parts) else np.concatenate(parts)
        for parts in zip(*((stream.ids, stream.entropy, stream.inputs) for stream in streams), strict=True)
    )
    return Stream(ids, streams[0].experts, entropy, inputs)


def from_logits(logits, top_k, inputs=None):
    """logits [T, L, E]"""
    scores = np.exp(logits - logits.max(axis=2, keepdims=True))
    scores /= scores.sum(axis=2, keepdims=True)
    entropy = -(scores * np.log(scores + 1e-30)).sum(axis=2)
    ids = np.argpartition(-logits, top_k - 1, axis=2)[:, :, :top_k].astype(np.int16)
    return Stream(ids, logits.shape[2], entropy, inputs)


class Router:
    """A healthy model. A logit sums the pulls of the expert, the kind of traffic, the request, the word and noise.

    Words follow Zipf's law, early layers route by word and later ones by request, and layers differ in every pull.
    """

    WORDS = 1000

    def __init__(self, layers, experts, top_k, seed=0, skew=0.3):
        self.top_k, self.seed, self.random = top_k, seed, np.random.default_rng(seed)
        self.shape = (layers, experts)
        self.by_word = np.linspace(0.9, 0.5, layers, dtype=np.float32)[:, None]
        self.by_context = self.random.uniform(0.5, 1.5, (layers, 1)).astype(np.float32)
        self.popularity = skew * self._normal()
        self.words = self.by_word * self._normal(self.WORDS)
        self.noise = np.sqrt(1 - self.by_word**2) * self._normal(self.WORDS)

    def _normal(self, *first):
        return self.random.standard_normal((*first, *self.shape), np.float32)

    def traffic(self, tokens, kind=0, request_tokens=512, scale=1.0, loop=None):
        """With `loop`, one request repeats a phrase of that many words."""
        traits = np.random.default_rng([self.seed, kind])
        pull = 0.3 * traits.standard_normal(self.shape, np.float32)
        zipf = 1 / (np.arange(self.WORDS) + 2)
        words = self.random.choice(traits.permutation(self.WORDS), tokens, p=zipf / zipf.sum())
        request = np.arange(tokens) // request_tokens
        noise = self.random.integers(self.WORDS, size=tokens)
        if loop:
            words, noise, request = np.resize(words[:loop], tokens), np.resize(noise[:loop], tokens), request * 0
        context = self.popularity + self.by_context * (pull + 0.1 * self._normal(request[-1] + 1))
        logits = (context[request] + self.words[words] + self.noise[noise]) * np.asarray(scale, np.float32)
        return from_logits(logits, self.top_k, words)


def collapsed(stream, layers=slice(None)):
    ids = stream.ids.copy()
    ids[:, layers] = np.arange(ids.shape[2])
    return stream.routed(ids)


def with_nan(stream, layers=slice(None)):
    entropy = stream.entropy.copy()
    entropy[:, layers] = np.nan
    return Stream(stream.ids, stream.experts, entropy, stream.inputs)


def silenced(stream, layer, experts, random, evenly=False):
    """Their routes go to other experts, `evenly` or by popularity."""
    ids = stream.ids.copy()
    chosen = ids[:, layer]
    weight = np.ones(stream.experts) if evenly else np.bincount(chosen.ravel(), minlength=stream.experts) + 0.01
    order = np.log(weight) + random.gumbel(size=(len(ids), stream.experts))
    np.put_along_axis(order, chosen.astype(int), np.inf, axis=1)
    order[:, experts] = -np.inf
    chosen[:] = np.argsort(-order, axis=1)[:, : ids.shape[2]]
    return stream.routed(ids)


def heated(stream, layer, expert, random, share=0.7):
    ids = stream.ids.copy()
    moved = (random.random(len(ids)) < share) & ~(ids[:, layer] == expert).any(axis=1)
    ids[moved, layer, random.integers(ids.shape[2], size=moved.sum())] = expert
    return stream.routed(ids)


def coldest_first(stream, layer):
    return np.argsort(stream.tally().counts[layer], kind="stable")


def alarms(verdicts):
    return [verdict for verdict in verdicts if verdict.severity != "info"]


def judged(stream, block=256, profile="adaptive", baseline=None, **settings):
    """Yields the tokens so far and the judge, after each block."""
    judge = Judge(stream.model, profile, ConditionSettings(**settings), baseline)
    for number, tally in enumerate(stream.blocks(block), 1):
        judge.feed(tally)
        yield min(number * block, len(stream)), judge


def history(stream, block=256, **options):
    """Every warning and critical verdict, with the tokens after which it held."""
    return [(at, verdict) for at, judge in judged(stream, block, **options) for verdict in alarms(judge.verdicts)]


def read_trace(path):
    with np.load(path) as trace:
        return Stream(trace["ids"].astype(np.int16), int(trace["num_experts"]))


def write_stream(path, stream):
    np.savez(path, ids=stream.ids, num_experts=stream.experts)
    return path


def cycled(stream, tokens, start=0):
    return stream[(start + np.arange(tokens)) % len(stream)]
