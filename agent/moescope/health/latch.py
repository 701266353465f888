"""Hysteresis: one condition's state in each layer."""

from __future__ import annotations

import numpy as np

from moescope.health.rules.departures import Departure
from moescope.health.rules.view import View
from moescope.health.verdict import CONDITIONS, Finding, Verdict, numbers
from moescope.routing.measures import ratio
from moescope.routing.model import Model
from moescope.routing.steps import Array


class Latch:
    """Keeps what was last found in each layer, and changes its mind only when a change has lasted."""

    def __init__(self, condition: str, model: Model) -> None:
        layers = len(model.layers)
        self.condition = condition
        self.held = np.zeros(layers, bool)
        self.seen = np.zeros(layers, bool)  # in the latest window, confirmed or not
        self.experts = np.zeros((layers, model.experts), bool)
        self._layers = np.array(model.layers)
        self._text = ""
        self._facts = np.full((5, layers), np.nan)  # value, threshold, usual, strength, actionable
        self._worst = np.zeros(layers)  # the furthest that a departure's level has been from the usual
        self._disagreed = np.zeros(layers)  # tokens for which `seen` has differed from `held`

    def see(self, *findings: Finding | None) -> None:
        """Takes the findings of a new window. A later one overrides an earlier one in the layers that both name."""
        self.seen = np.zeros_like(self.seen)
        for finding in findings:
            if finding is None or not finding.layers.any():
                continue
            self.seen |= finding.layers
            self._text = finding.text
            strength = finding.value if finding.strength is None else finding.strength
            facts = (finding.value, finding.threshold, finding.usual, strength, finding.actionable)
            for kept, fact in zip(self._facts, facts, strict=True):
                np.copyto(kept, fact, where=finding.layers)
            if finding.experts is not None:
                np.copyto(self.experts, finding.experts, where=finding.layers[:, None])

    def sustain(self, departure: Departure, now: View) -> None:
        """Also sees the departure wherever it held and has not receded."""
        if not (self.held | self.seen).any():
            return
        away = departure.level(now, self.experts) - self._facts[2]
        reached = ratio(away * np.sign(self._worst), np.abs(self._worst))
        self._worst = np.where(self.seen & ~(self.held & (reached > 0) & (reached < 1)), away, self._worst)
        self.seen |= self.held & (reached > departure.lasting)

    def settle(self, tokens: Array, confirm_tokens: int) -> None:
        """`tokens` [L] have gone by since the last window."""
        differs = self.seen != self.held
        self._disagreed = (self._disagreed + tokens) * differs
        flips = differs & (self._disagreed >= confirm_tokens)
        self.held ^= flips
        self._disagreed[flips] = 0

    @property
    def waiting(self) -> bool:
        return bool(self._disagreed.any())

    def clear(self, layers: Array) -> None:
        self.held[layers] = self.seen[layers] = False
        self._disagreed[layers] = 0

    def verdict(self, layers: Array) -> Verdict:
        """The verdict on some of the layers where it holds. layers [L] bool"""
        rows = np.flatnonzero(layers)
        row = rows[self._facts[3, rows].argmax()]
        value, threshold, usual = self._facts[:3, row].tolist()
        named, experts = self._layers[rows].tolist(), np.flatnonzero(self.experts[row]).tolist()
        text = self._text.format(value=value, threshold=threshold, usual=usual, experts=numbers("expert", experts))
        where = numbers("Layer", named) + (f", worst in layer {self._layers[row]}" if len(rows) > 1 else "")
        severity, advice = CONDITIONS[self.condition]
        return Verdict(
            self.condition,
            severity,
            tuple(named),
            tuple(experts),
            value,
            threshold,
            f"{where}: {text}.",
            advice,
            bool(self._facts[4, rows].any()),
        )
