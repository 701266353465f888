"""Turns blocks of tokens into verdicts. It has no clock and no I/O, so a live engine and a file are judged alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from moescope.errors import MoescopeError
from moescope.health.baseline import Baseline, remembered
from moescope.health.evidence import BUCKETS, Evidence
from moescope.health.latch import Latch
from moescope.health.rules import BY_REFERENCE, BY_THEMSELVES, LIMITS, REPORTED_AS
from moescope.health.rules.collapse import FEW_KINDS
from moescope.health.rules.drift import load_drift
from moescope.health.rules.spans import REFERENCE_BUCKETS, Spans
from moescope.health.rules.view import View, upper_median
from moescope.health.verdict import CONDITIONS, Verdict
from moescope.routing import measures
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.settings.conditions import ConditionSettings, Profile

ABSENT_WINDOWS = 32  # A layer that gets no token for this long is forgotten, with its verdicts.
PREDECESSOR_WINDOWS = 32  # By then the baseline has seen enough healthy traffic to stand alone.
_ORDER = {condition: place for place, condition in enumerate(CONDITIONS)}
_COMPARE_BUCKETS = 2  # The rules that cost more run once in so many buckets.


class Judge:
    """Judges tokens as they arrive, and learns from those that pass through the window without raising a suspicion."""

    def __init__(
        self, model: Model, profile: Profile, settings: ConditionSettings, baseline: Baseline | None = None
    ) -> None:
        layers = len(model.layers)
        self.model = model
        self.profile = profile
        self.settings = settings
        self.window = self._recent = Tally.zeros(layers, model.experts)
        self.baseline = baseline or Baseline(self.window)
        self.predecessor: Baseline | None = None  # of a checkpoint whose experts may be numbered otherwise
        self.drift = np.full(layers, np.nan)  # bits
        self._absent = np.zeros(layers)  # tokens of other layers since this one had any
        self._silences = np.zeros((layers, model.experts))
        self._evidence = Evidence(layers, model.experts, settings.window_tokens)
        self._uncompared = np.zeros(layers)  # tokens since the costlier rules last ran
        self._compared_at = 0.0  # the position then
        self._steered_at = -np.inf  # and after the last steered block
        self._repeated_at = -np.inf  # the position at which most layers last had one token's routes only
        self._limits = LIMITS[profile]
        # The sequential rules run in both profiles, so that neither learns from a fault. A limit has the last word.
        self._sequential = {name: Latch(REPORTED_AS.get(name, name), model) for name in BY_THEMSELVES | BY_REFERENCE}
        self._on_window = {name: Latch(name, model) for name in (*self._limits, "drift")}
        self._latches = self._sequential | self._on_window

    @property
    def tokens(self) -> float:
        """Gone by so far. Verdicts are dated in these."""
        return self._evidence.tokens

    @property
    def judged(self) -> bool:
        """Whether there have been enough tokens for a verdict."""
        found = any(latch.held.any() for latch in self._sequential.values())
        return found or bool(self._view(self.window, BUCKETS).enough.any())

    @property
    def ready(self) -> bool:
        """Whether the baseline has enough tokens to compare with."""
        return bool(self._view(self.baseline.tally, REFERENCE_BUCKETS).enough.any())

    @property
    def verdicts(self) -> list[Verdict]:
        """The conditions that hold, worst first."""
        return [latch.verdict(layers) for latch, layers in self._reported()]

    @property
    def episodes(self) -> list[Verdict]:
        """The same, but with layers apart where a condition began in them at different times."""
        gap = self.settings.window_tokens / 2
        return [latch.verdict(group) for latch, layers in self._reported() for group in latch.by_onset(layers, gap)]

    @property
    def dead(self) -> int:
        """Dead experts, over all layers."""
        latch = self._latches["dead_experts"]
        return int(latch.experts[latch.held].sum())

    def since(self, position: float) -> Tally:
        """The window's tokens from that position on."""
        return self._evidence.latest(max(int((self.tokens - position) / self._evidence.bucket_tokens), 1))

    def feed(self, block: Tally, *, steered: bool = False, suspect: bool = False) -> None:
        """Takes the next block, of any size. It is judged but never learned if it was `steered`, or is `suspect`."""
        if not block.tokens.any():
            return
        if steered:  # Steering moves tokens to other experts on purpose.
            block = replace(block, compared=block.compared * 0, kept=block.kept * 0)
        settings = self.settings
        self._uncompared += block.tokens
        self._absent = (self._absent + min(block.tokens.max(), settings.window_tokens)) * (block.tokens == 0)
        if suspect:  # The fault came some time before the check that found it.
            self._evidence.distrust(block.tokens > 0)
        healthy = self._evidence.add(block, clean=not (steered or suspect))
        self._steered_at = self.tokens if steered else self._steered_at
        if healthy is None:
            return
        if healthy.tokens.any():
            self.baseline = self.baseline.learned(healthy, settings.baseline_tokens)
            self._recent = remembered(self._recent, healthy, settings.window_tokens)
            self._silences = (self._silences + healthy.tokens[:, None]) * (healthy.counts == 0)
        if self.baseline.tally.tokens.min() > PREDECESSOR_WINDOWS * settings.window_tokens:
            self.predecessor = None
        if (gone := self._absent > ABSENT_WINDOWS * settings.window_tokens).any():
            self._evidence.forget(gone)
            for latch in (*self._sequential.values(), *self._on_window.values()):
                latch.clear(gone)
        self._note_repetition(block)
        self._judge(compare=self._uncompared.max() > _COMPARE_BUCKETS * self._evidence.bucket_tokens - 1)

    def require_enough(self, baseline: Baseline) -> None:
        if not self._view(baseline.tally, REFERENCE_BUCKETS).enough.any():
            has, needs = baseline.tally.tokens.max(), REFERENCE_BUCKETS * self._evidence.bucket_tokens
            raise MoescopeError(f"the baseline has {has:,.0f} tokens and needs {needs:,.0f}; give it more traffic")

    def rebase(self, baseline: Baseline | None, predecessor: Baseline | None = None) -> None:
        """Takes another baseline, or starts anew, and judges the window again."""
        self._recent, self._silences = Tally.zeros(*self._silences.shape), np.zeros_like(self._silences)
        self.baseline, self.predecessor = baseline or Baseline(self._recent), predecessor
        everywhere = np.ones(len(self.model.layers), bool)
        for name in BY_REFERENCE:
            # What the window holds from before a fault would show that fault again.
            self._evidence.distrust(everywhere * self._sequential[name].held.any())
            self._sequential[name].clear(everywhere)
        self._on_window["drift"].clear(everywhere)
        self._compared_at = -np.inf
        self._judge(compare=True)

    def _note_repetition(self, block: Tally) -> None:
        """One repeated token says nothing about the usual load or entropy, so it is neither compared nor learned."""
        if upper_median(self._view(self._evidence.latest(1), 1).spread) < self.settings.collapse_spread:
            self._repeated_at = self.tokens + self._evidence.bucket_tokens
            self._evidence.distrust(block.tokens > 0, int(block.tokens.max() / self._evidence.bucket_tokens) + 2)

    def _judge(self, *, compare: bool) -> None:
        spans = Spans(
            self._evidence,
            self.model.top_k,
            self.settings,
            self._recent,
            self._silences,
            baseline=self._view(self.baseline.tally, REFERENCE_BUCKETS),
            predecessor=self._view(self.predecessor.tally, REFERENCE_BUCKETS) if self.predecessor else None,
            usable=(self.tokens - self._repeated_at) / self._evidence.bucket_tokens,
            steered=self.tokens - self._steered_at < self.settings.window_tokens,
            uncompared=(self._compared_at, self.tokens),
        )
        window = spans.latest(BUCKETS)
        self.window = window.tally
        # The tokens that end a fault may still hold some of it.
        faulty = {name: latch.held.copy() for name, latch in self._sequential.items()}
        for name, rule in (BY_THEMSELVES | BY_REFERENCE if compare else BY_THEMSELVES).items():
            self._sequential[name].see(rule.find(spans))
            self._sequential[name].follow(rule.level, self._evidence, self.settings.confirm_tokens)
        if compare:
            self._judge_window(window, spans.baseline)
        faulty = {name: faulty[name] | latch.held | latch.seen for name, latch in self._sequential.items()}
        # These corrupt the input of other layers, so no layer learns while one holds.
        spreads = any(faulty[name].any() for name in (*BY_THEMSELVES, "model_suspect", "late_drift"))
        self._evidence.distrust(np.any(list(faulty.values()), axis=0) | (window.variety < FEW_KINDS) | spreads)

    def _judge_window(self, window: View, baseline: View) -> None:
        settings, latches = self.settings, self._on_window
        for name, rule in self._limits.items():
            latches[name].see([rule(window, settings, latches[name].held)])
        self.drift = measures.drift(window.rates, baseline.rates).astype(np.float64)
        start = max(self.tokens - max(settings.window_tokens, self._uncompared.max()), 0)
        if any(latch.last.max() > start for latch in self._sequential.values()):
            latches["drift"].clear(window.enough)  # A fault in the window has moved the load.
        else:
            latches["drift"].see([load_drift(window, self.drift, settings, latches["drift"].held)])
        for latch in latches.values():
            if not latch.idle:
                latch.settle(self._uncompared, settings.confirm_tokens, (start, self.tokens))
        self._uncompared[:], self._compared_at = 0, self.tokens

    def _reported(self) -> Iterator[tuple[Latch, Array]]:
        """Each condition that holds, with its layers. A fault's symptoms in its own layers are not listed again."""
        latches = self._latches
        broken = latches["router_collapse"].held | latches["nonfinite_logits"].held
        hidden: dict[str, Array] = dict.fromkeys((*BY_REFERENCE, "invalid_routes"), broken)
        hidden["expert_imbalance"] = broken | latches["hot_expert"].held
        hidden["model_suspect"] = np.full_like(broken, broken.any())
        hidden["late_drift"] = np.full_like(broken, (broken | latches["model_suspect"].held).any())
        for name, latch in sorted(latches.items(), key=lambda named: _ORDER[named[1].condition]):
            layers = latch.held & ~hidden[name] if name in hidden and name not in self._limits else latch.held
            if layers.any():
                yield latch, layers

    def _view(self, tally: Tally, buckets: int) -> View:
        return View.of(tally, self.model.top_k, buckets * self._evidence.bucket_tokens)
