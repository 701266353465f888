"""Turns blocks of tokens into verdicts. It has no clock and no I/O, so a live engine and a file are judged alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from moescope.errors import MoescopeError
from moescope.health.baseline import Baseline
from moescope.health.evidence import BUCKETS, Evidence
from moescope.health.latch import Latch
from moescope.health.rules import capacity, critical, devices, fixed
from moescope.health.rules.departures import DEPARTURES
from moescope.health.rules.drift import traffic_drift
from moescope.health.rules.view import View
from moescope.health.verdict import CONDITIONS, Finding, Verdict
from moescope.routing import measures
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.settings.conditions import ConditionSettings, Profile

ABSENT_WINDOWS = 32  # a layer that gets no token for this long is forgotten, with its verdicts

# A rule that needs no baseline. Its last argument marks the layers where its condition already holds. [L]
Rule = Callable[[View, ConditionSettings, Array], Finding | None]

CRITICAL: dict[str, Rule] = {"router_collapse": critical.router_collapse, "nonfinite_logits": critical.nonfinite_logits}
ADAPTIVE: dict[str, Rule] = {
    "device_imbalance": devices.mean_device_imbalance,
    "cross_device_share": devices.cross_device_beyond_random,
    "overflow": capacity.dropped_routes,
    "cache_misses": capacity.cache_misses,
}
FIXED: dict[str, Rule] = ADAPTIVE | {
    "entropy_shift": fixed.low_entropy,
    "hot_expert": fixed.high_peak_to_mean,
    "expert_imbalance": fixed.low_elbi,
    "device_imbalance": devices.device_imbalance,
    "cross_device_share": fixed.high_cross_device,
    "overflow": fixed.dropped_or_modelled_overflow,
}


class Judge:
    """Compares each window with two references: the baseline, and the healthy tokens just before the window.

    The baseline catches a fault that is there at a restart. The recent tokens catch one in traffic that the baseline
    has hardly seen. Both learn only from tokens that have passed through the window without raising a suspicion.
    """

    def __init__(
        self, model: Model, profile: Profile, settings: ConditionSettings, baseline: Baseline | None = None
    ) -> None:
        layers = len(model.layers)
        self.model = model
        self.profile = profile
        self.settings = settings
        self.window = Tally.zeros(layers, model.experts)
        self.baseline = baseline or Baseline(self.window)
        self.drift = np.full(layers, np.nan)  # bits
        self._evidence = Evidence(layers, model.experts, settings.window_tokens)
        self._unjudged = np.zeros(layers)  # tokens since the last window
        self._absent = np.zeros(layers)  # tokens of other layers since this one had any
        self._rules = FIXED if profile == "fixed" else ADAPTIVE
        # Departures are tracked in both profiles, so that neither learns from a fault.
        self._departures = {name: Latch(name, model) for name in DEPARTURES}
        self._latches = {
            name: self._departures[name] if name in DEPARTURES and name not in self._rules else Latch(name, model)
            for name in CONDITIONS
        }

    @property
    def judged(self) -> bool:
        """Whether there have been enough tokens for a verdict."""
        return bool(self._view(self.window, 1).enough.any() or self._critical().any())

    @property
    def ready(self) -> bool:
        """Whether the baseline has enough tokens to compare with."""
        return bool(self._view(self.baseline.tally, 1 / 2).enough.any())

    @property
    def verdicts(self) -> list[Verdict]:
        """The conditions that hold, worst first. A fault's symptoms in its own layers are not listed again."""
        broken = self._critical()
        verdicts = []
        for name, latch in self._latches.items():
            layers = latch.held & ~broken if name in DEPARTURES or name == "drift" else latch.held
            if name == "expert_imbalance" and name not in self._rules:
                layers = layers & ~self._latches["hot_expert"].held
            if layers.any():
                verdicts.append(latch.verdict(layers))
        return verdicts

    @property
    def dead(self) -> int:
        """Dead experts, over all layers."""
        latch = self._latches["dead_experts"]
        return int(latch.experts[latch.held].sum())

    def feed(self, block: Tally, steered: bool = False) -> None:
        """Takes the next block, of any size. What was `steered` is judged, but never learned."""
        if not block.tokens.any():
            return
        self._unjudged += block.tokens
        self._absent = (self._absent + min(block.tokens.max(), self.settings.window_tokens)) * (block.tokens == 0)
        healthy = self._evidence.add(block, clean=not steered)
        if healthy is None:
            return
        self.baseline = self.baseline.learned(healthy, self.settings.baseline_tokens)
        self._evidence.forget(self._absent > ABSENT_WINDOWS * self.settings.window_tokens)
        self.window = self._evidence.window()
        self._judge()
        self._unjudged[:] = 0

    def require_enough(self, baseline: Baseline) -> None:
        if not self._view(baseline.tally, 1 / 2).enough.any():
            has, needs = baseline.tally.tokens.max(), self.settings.window_tokens // 2
            raise MoescopeError(f"the baseline has {has:,.0f} tokens and needs {needs:,}; give it more traffic")

    def rebase(self, baseline: Baseline | None) -> None:
        """Takes another baseline, or starts anew, and drops what was concluded from the old one."""
        self.baseline = baseline or Baseline(Tally.zeros(*self.window.counts.shape))
        self.drift = np.full_like(self.drift, np.nan)
        self._evidence.forget_recent()
        for latch in (*self._departures.values(), self._latches["drift"]):
            latch.clear(np.ones_like(latch.held))

    def _judge(self) -> None:
        settings, latches = self.settings, self._latches
        now = self._view(self.window, 1)
        # A critical fault is plain enough to be judged on a quarter of a window.
        early = now if now.enough.all() else self._view(self.window, 1 / 4)
        for name, rule in CRITICAL.items():
            latches[name].see(rule(early, settings, latches[name].held))
        for name, rule in self._rules.items():
            latches[name].see(rule(now, settings, latches[name].held))

        baseline = self._view(self.baseline.tally, 1 / 2)
        self.drift = measures.drift(now.rates, baseline.rates).astype(np.float64)
        latches["drift"].see(traffic_drift(self.drift, settings, latches["drift"].held))
        repetitive = now.variety < critical.FEW_KINDS
        references = () if repetitive.all() else (self._view(self._evidence.recent(), 1 / 2), baseline)
        for name, departure in DEPARTURES.items():
            self._departures[name].see(*(departure.find(now, usual, settings) for usual in references))
            self._departures[name].sustain(departure, now)

        gone = self.window.tokens == 0
        for latch in {*latches.values(), *self._departures.values()}:
            if latch.held.any() or latch.seen.any() or latch.waiting:
                latch.settle(self._unjudged, settings.confirm_tokens)
                latch.clear(gone)
        suspect = np.any([latch.held | latch.seen for latch in self._departures.values()], axis=0)
        # A critical fault corrupts the input of other layers, so no layer learns while there is one.
        broken = any(latches[name].held.any() or latches[name].seen.any() for name in CRITICAL)
        self._evidence.distrust(suspect | repetitive | broken)

    def _critical(self) -> Array:
        return np.asarray(np.any([self._latches[name].held for name in CRITICAL], axis=0))

    def _view(self, tally: Tally, windows: float) -> View:
        """Only layers with at least `windows` windows of tokens are judged, less a tenth of a bucket for rounding."""
        enough = tally.tokens > (windows - 0.1 / BUCKETS) * self.settings.window_tokens
        return View(tally, self.model.top_k, enough, self._evidence.least_rates)
