"""The router temperature that restores a baseline's entropy, and whether a temperature harms a router."""

from dataclasses import replace

import numpy as np

from moescope.routing.measures import layer_mean
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tuning import Forecast, Tuning
from moescope_rebalance.decision import NoChange, Proposal, Verification, delivered

FACTORS = np.geomspace(1 / 4, 4, 7)  # tried on the temperature in force; the middle one is 1
HARMFUL_LOSS = 0.05  # of ELBI, in a router whose choice a temperature changes
_MOST_LAYERS = 0.75
_SMALLEST_SHIFT = 0.1  # of log tau: sampling alone moves the solution by half as much
_SMALLEST_LOCAL_SHIFT = 0.3  # a change of traffic moves single layers this far
_OVERSHOOT_NATS = 0.15  # traffic moves the mean entropy of layers by less than half of this


def candidates(model: Model, in_force: Tuning) -> list[Tuning]:
    """What a dry run is to try: no temperature, and then the one in force times each of FACTORS."""
    tau, _, cooldown = in_force.dense(model)
    return [Tuning(), *(Tuning(model.layers, tau * factor, cooldown=cooldown) for factor in FACTORS.tolist())]


def solve(forecast: Forecast, target: Array, rows: Array | list[int], experts: int) -> float:
    """The factor on tau that gives `rows` the mean entropy of `target` [L], or NaN. `forecast` is of `candidates`."""
    entropy = np.vstack([forecast.entropy[1:], target])[:, rows]
    known = np.isfinite(entropy).all(axis=0)
    if not known.any():
        return np.nan
    # The log-odds of entropy are nearly linear in log tau.
    filled = (entropy[:, known].mean(axis=1) / np.log(experts)).clip(1e-6, 1 - 1e-6)
    odds = np.log(filled / (1 - filled))
    return float(np.exp(np.interp(odds[-1], odds[:-1], np.log(FACTORS))))


def propose(
    forecast: Forecast,
    tau: Array,
    target: Array,
    flagged: Array,
    experts: int,
    *,
    step: float,
    limit: float,
    budget: float,
) -> Proposal | NoChange:
    """The next `tau` [L] on the way to the entropy `target` [L], after a shift was noticed in `flagged` [L]."""
    wanted = _restoring(forecast, tau, target, flagged, experts)
    eased = wanted.clip(np.minimum(tau, 1), np.maximum(tau, 1))
    if (eased != tau).any():
        # What is left after a fault has gone is the sample's error, and would otherwise stay for good.
        eased[(eased != tau) & (abs(np.log(eased)) < _SMALLEST_LOCAL_SHIFT)] = 1
        return Proposal(eased, "the fault has receded", rows=eased != 1, withdraws=True)
    new = wanted.clip(tau / step, tau * step).clip(1 / limit, limit).astype(np.float32)
    changed = abs(np.log(new / tau)) > 1e-3
    if not changed.any():
        at_limit = f"tau is at its limit of {limit:g}"
        return NoChange(at_limit if (wanted != tau).any() else "entropy is as near the baseline's as tau takes it")
    moved = layer_mean(_at_factors(forecast.moved, new / tau))
    if moved > budget:
        return NoChange(f"tau would move {moved:.0%} of routing weight, beyond its budget of {budget:.0%}", True)
    before, predicted = (layer_mean(_at_factors(forecast.entropy, each / tau)[new != 1]) for each in (tau, new))
    return Proposal(
        new, f"to take entropy from {before:.2f} to {predicted:.2f} nats", before, predicted, new != 1, moved
    )


def verify(proposal: Proposal, target: Array, live: Array, without: Array) -> Verification:
    """`live` [L] is the entropy under the proposal, and `without` [L] that of the same traffic under the old tau."""
    goal, after, old = (layer_mean(entropy[proposal.rows]) for entropy in (target, live, without))
    worked = delivered(
        abs(proposal.before - goal) - abs(proposal.predicted - goal), abs(old - goal) - abs(after - goal)
    )
    return Verification(
        worked, f"entropy is {after:.2f} nats, against {old:.2f} without it and a baseline of {goal:.2f}"
    )


def overshooting(tau: Array, entropy: Array, target: Array, flagged: Array) -> Array:
    """The layers [L] in which `tau` has taken the entropy past its target, as it does once its fault has gone."""
    beyond = np.sign(tau - 1) * (entropy - target)
    return np.asarray(
        (tau != 1) & (layer_mean(beyond[tau != 1]) > _OVERSHOOT_NATS) | flagged & (beyond > _OVERSHOOT_NATS)
    )


def guard_candidates(in_force: Tuning, changed: Tuning) -> list[Tuning]:
    """What a dry run is to try for `harm`."""
    return [in_force, changed, replace(changed, tau=None, cooldown=None)]


def harm(forecast: Forecast, rows: Array) -> tuple[bool, str]:
    """Whether a temperature or a cool-down upsets a router that selects with a correction or by group, and the figures.

    It is compared with no temperature too, so that neither small steps nor a forced one in force hide the loss.
    """
    in_force, changed, neutral = (layer_mean(elbi[rows]) for elbi in forecast.elbi)
    best = max(in_force, neutral)
    text = (
        f"this router selects with a correction or by group, and a dry run takes ELBI from {best:.3f} to {changed:.3f}"
    )
    return not changed >= best - HARMFUL_LOSS, text


def _restoring(forecast: Forecast, tau: Array, target: Array, flagged: Array, experts: int) -> Array:
    """Traffic moves single layers about as far as a fault does, so layers that have shifted alike share one factor."""
    own = np.log([solve(forecast, target, [row], experts) for row in range(len(tau))])
    flagged = flagged & np.isfinite(own)
    if not flagged.any():
        return tau
    common = np.quantile(own[flagged], 0.5, method="lower")
    alike = abs(own - common) < abs(own)
    everywhere = alike.sum() >= _MOST_LAYERS * np.isfinite(own).sum()
    rows = np.ones_like(flagged) if everywhere else flagged & alike
    factor = solve(forecast, target, rows, experts)
    smallest = _SMALLEST_SHIFT if everywhere else _SMALLEST_LOCAL_SHIFT
    if not abs(np.log(factor)) > smallest:
        return tau
    restored = np.where(rows, tau * factor, tau)
    return np.where(rows & (abs(np.log(restored)) < smallest), 1, restored)


def _at_factors(values: Array, factors: Array) -> Array:
    """A forecast's values [K, L], read off at each layer's own factor [L]. -> [L]"""
    grid = np.log(FACTORS)
    return np.array([np.interp(at, grid, curve) for at, curve in zip(np.log(factors), values[1:].T, strict=True)])
