"""What `rebalance plan` says about a plan, as JSON and as text."""

from __future__ import annotations

import math
from dataclasses import dataclass

from moescope.routing.placement import Placement
from moescope_rebalance.placement.traffic import Trial
from moescope_rebalance.placement.verdict import balance

NOTHING_UNSEEN = "There is no unseen traffic, so these figures flatter. Give a longer trace, more files or --test."


@dataclass(frozen=True)
class Figures:
    trial: Trial
    reference: float  # the balancedness that the gain is measured from

    @classmethod
    def of(cls, trial: Trial, current: Placement | None) -> Figures:
        """An engine's starting order changes with its spare slots, so gains over that would not compare."""
        _, layers, experts = trial.scored.shape
        reference = current or Placement.in_order(layers, experts, trial.seen.placement.devices)
        return cls(trial, balance(reference, trial.scored))

    @property
    def saving(self) -> float:
        return 1 - self.reference / self.trial.judged.after

    def document(self) -> dict[str, object]:
        seen, unseen, judged = self.trial.seen, self.trial.unseen, self.trial.judged
        return {
            "unseen_balancedness": unseen and unseen.after,
            "unseen_before": unseen and unseen.before,
            "unseen_samples": len(self.trial.scored) if unseen else 0,
            "before": seen.before,
            "after": seen.after,
            "reference": self.reference,
            "gain": judged.after - self.reference,
            "saving": self.saving,
        } | {name: getattr(judged, name) for name in ("moves", "moved", "worthwhile", "objection")}

    def lines(self, replaced: str) -> list[str]:
        seen, unseen, judged = self.trial.seen, self.trial.unseen, self.trial.judged
        planned = "on the load that it was planned for"
        scored = f"on {samples(len(self.trial.scored))} of unseen traffic" if unseen else planned
        gain = f"{abs(self.saving):.1%} {'more' if self.saving < 0 else 'less'} load on the busiest GPUs"
        if not math.isclose(self.reference, judged.before):
            gain += f" than with the experts in order and no spare slots ({self.reference:.3f})"
        return [
            f"Balancedness  {judged.before:.3f} -> {judged.after:.3f} {scored}, against {replaced}",
            *([f"              {seen.before:.3f} -> {seen.after:.3f} {planned}"] if unseen else []),
            f"Gain          {gain}",
            f"Copies        {judged.moves:,} experts, {judged.moved:.1%} of the slots",
            f"Not worth it: {judged.objection}." if judged.objection else "Worth applying.",
        ]


def samples(count: int) -> str:
    return f"{count:,} sample{'s' * (count != 1)}"
