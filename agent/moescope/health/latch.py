"""One condition's state in each layer: whether it holds, what was found, and from when to when."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from moescope.health.evidence import BUCKETS, Evidence
from moescope.health.onset import faulty_run
from moescope.health.rules.view import View
from moescope.health.verdict import CONDITIONS, Finding, Verdict, numbers
from moescope.routing.model import Model
from moescope.routing.steps import Array

# The measure in which a fault shows. It takes N rows of tokens and their faulty experts [N, E], and gives [N].
Level = Callable[[View, Array], Array]

_FACTS = ("value", "threshold", "usual", "strength", "actionable", "edge", "sign", "patience")


class Latch:
    def __init__(self, condition: str, model: Model) -> None:
        layers = len(model.layers)
        self.condition = condition
        self.held = np.zeros(layers, bool)
        self.seen = np.zeros(layers, bool)  # at the latest judgement, confirmed or not
        self.experts = np.zeros((layers, model.experts), bool)
        self.began, self.detected, self.last = np.full((3, layers), -np.inf)  # positions, as in Verdict
        self._model = model
        self._facts = {name: np.full(layers, np.nan) for name in _FACTS}
        self._words = np.empty((layers, 2), object)  # text and advice
        self._disagreed = np.zeros(layers)  # tokens for which `seen` has differed from `held`

    def see(self, findings: Iterable[Finding | None]) -> None:
        """Takes the findings of a new judgement. In each layer the strongest counts."""
        self.seen = np.zeros_like(self.seen)
        for finding in findings:
            if finding is None or not finding.layers.any():
                continue
            facts = vars(finding) | {"strength": finding.value if finding.strength is None else finding.strength}
            taken = finding.layers & (~self.seen | (facts["strength"] > self._facts["strength"]))
            self.seen |= taken
            self._words[taken] = finding.text, finding.advice
            for name, kept in self._facts.items():
                np.copyto(kept, facts[name], where=taken)
            if finding.experts is not None:
                np.copyto(self.experts, finding.experts, where=taken[:, None])

    def follow(self, level: Level, evidence: Evidence, confirm_tokens: int) -> None:
        """For a sequential rule. A fault holds once it is found, and until its own level has recovered.

        So it outlasts a change of traffic.
        """
        if not len(rows := np.flatnonzero(self.seen | self.held)):
            return
        buckets, edges = evidence.history(rows)
        view = View.of(buckets, self._model.top_k, evidence.bucket_tokens)
        levels = level(view, self.experts[rows].repeat(BUCKETS, axis=0)).reshape(-1, BUCKETS)
        excess = np.nan_to_num((levels - self._facts["edge"][rows, None]) * self._facts["sign"][rows, None])
        patience = np.fmax(self._facts["patience"][rows], confirm_tokens) / evidence.bucket_tokens
        start, stop = faulty_run(excess, patience.clip(1, BUCKETS))
        # Buckets that say nothing, such as those without a sampled token, do not show that a fault is over.
        silent = self.held[rows] & (np.isnan(levels) | (np.arange(BUCKETS) < BUCKETS - patience[:, None])).all(axis=1)
        each = np.arange(len(rows))
        ended = ~self.held[rows] & (edges[each, stop] <= self.last[rows])  # It is the run that has resolved already.
        present = (start < stop) & (BUCKETS - stop < patience.clip(1)) & ~ended

        new = present & ~self.held[rows]
        self.began[rows[new]] = np.maximum(edges[each, start], self.last[rows])[new]
        self.detected[rows[new]] = evidence.tokens
        self.last[rows[present]] = np.where(stop == BUCKETS, evidence.tokens, edges[each, stop])[present]
        self.held[rows] = present | silent

    def settle(self, advance: Array, confirm_tokens: int, window: tuple[float, float]) -> None:
        """For a rule on the whole window, whose positions those are. `advance` [L] is the tokens since the last call.

        It flips `held` where `seen` has differed from it for `confirm_tokens`.
        """
        differs = self.seen != self.held
        self.began[self.seen & ~self.held & (self._disagreed == 0)] = window[0]
        self._disagreed = (self._disagreed + advance) * differs
        flips = differs & (self._disagreed >= confirm_tokens)
        self.held ^= flips
        self._disagreed[flips] = 0
        self.detected[flips] = self.last[self.seen] = window[1]

    @property
    def idle(self) -> bool:
        return not (self.held.any() or self.seen.any() or self._disagreed.any())

    def clear(self, layers: Array) -> None:
        self.held[layers] = self.seen[layers] = False
        self._disagreed[layers], self.last[layers] = 0, -np.inf

    def by_onset(self, layers: Array, gap: float) -> Iterator[Array]:
        """Those layers [L] bool, in groups whose onsets lie more than `gap` tokens apart."""
        onsets = np.sort(self.began[layers])
        firsts = onsets[np.diff(onsets, prepend=-np.inf) > gap]
        for first, beyond in zip(firsts, [*firsts[1:], np.inf], strict=True):
            yield layers & (self.began >= first) & (self.began < beyond)

    def verdict(self, layers: Array) -> Verdict:
        """The verdict on some of the layers where it holds. layers [L] bool"""
        rows, numbered = np.flatnonzero(layers), self._model.layers
        row = rows[self._facts["strength"][rows].argmax()]
        facts = {name: float(self._facts[name][row]) for name in ("value", "threshold", "usual")}
        named, experts = tuple(numbered[row] for row in rows), tuple(np.flatnonzero(self.experts[row]).tolist())
        (text, advice), (severity, usual_advice) = self._words[row], CONDITIONS[self.condition]
        where = numbers("Layer", named) + (f", worst in layer {numbered[row]}" if len(rows) > 1 else "")
        return Verdict(
            self.condition,
            severity,
            named,
            experts if "{experts}" in text else (),
            facts["value"],
            facts["threshold"],
            f"{where}: {text.format(experts=numbers('expert', experts), **facts)}.",
            advice or usual_advice,
            bool(self._facts["actionable"][rows].any()),
            (round(np.median(self.began[rows])), round(self.last[rows].max())),
            round(self.detected[rows].min()),
        )
