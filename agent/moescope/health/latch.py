"""Hysteresis: one condition's state in each layer."""

from __future__ import annotations

import numpy as np

from moescope.health.rules.departures import Departure
from moescope.health.rules.view import View
from moescope.health.verdict import CONDITIONS, Finding, Verdict, numbers
from moescope.routing.measures import ratio
from moescope.routing.model import Model
from moescope.routing.steps import Array

_USUAL, _STRENGTH, _ACTIONABLE = 2, 3, 4  # rows of a latch's facts


class Latch:
    """Keeps what was last found in each layer, and starts or ends the condition only once that has lasted."""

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
        """Counts the departure as seen wherever it holds and its level has not recovered."""
        if not (self.held | self.seen).any():
            return
        away = departure.level(now, self.experts) - self._facts[_USUAL]
        reached = ratio(away * np.sign(self._worst), np.abs(self._worst))
        self._worst = np.where(self.seen & ~(self.held & (reached > 0) & (reached < 1)), away, self._worst)
        self.seen |= self.held & (reached > departure.lasting)

    def settle(self, tokens: Array, confirm_tokens: int) -> None:
        """Flips `held` where `seen` has differed from it for `confirm_tokens`. `tokens` [L] is the latest advance."""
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
        row = rows[self._facts[_STRENGTH, rows].argmax()]
        value, threshold, usual = self._facts[:_STRENGTH, row].tolist()
        named, experts = tuple(self._layers[rows].tolist()), tuple(np.flatnonzero(self.experts[row]).tolist())
        text = self._text.format(value=value, threshold=threshold, usual=usual, experts=numbers("expert", experts))
        where = numbers("Layer", named) + (f", worst in layer {self._layers[row]}" if len(rows) > 1 else "")
        severity, advice = CONDITIONS[self.condition]
        summary, actionable = f"{where}: {text}.", bool(self._facts[_ACTIONABLE, rows].any())
        return Verdict(self.condition, severity, named, experts, value, threshold, summary, advice, actionable)
