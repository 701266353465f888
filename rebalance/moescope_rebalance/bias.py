"""The selection bias that evens out the experts. Every fit is `candidates`, a dry run of them, and a choice."""

import math
from collections.abc import Sequence

import numpy as np

from moescope.routing.measures import elbi, elbi_beyond_chance, layer_mean, shares
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tuning import Forecast, Tuning
from moescope_rebalance.decision import NoChange, Proposal, Verification, delivered

_GAINS = np.append(0, 2.0 ** np.arange(-6, 3))  # logits per unit of excess load; flat routers need the small ones
_GAINS_IN_A_STEP = 7  # a limited step would clip the larger ones to nearly the same bias
_BUDGET_MARGIN = 0.95  # the next tokens will differ from the sample
_NEAR_BASELINE = 0.05  # ELBI
_WORTHWHILE_GAIN = 0.02  # ELBI
_WORTHWHILE_REFIT = 0.05  # with the budget spent a new bias is only a refit, which chance favours by up to 0.03
_SPENT = 0.8  # of the budget


def candidates(
    model: Model,
    in_force: Tuning,
    counts: Array,  # [L, E] under the bias in force
    bound: float,
    *,
    target: Array | None = None,  # [L, E] the load to aim at; by default an even one
    flagged: Array | None = None,  # [L] the layers to correct; by default all
    step: float = math.inf,  # the furthest from the bias in force
) -> list[Tuning]:
    """What a dry run is to try: no bias, the bias in force, and ever larger steps against the excess load."""
    tau, bias, cooldown = in_force.dense(model)
    excess = np.nan_to_num(shares(counts) - (1 / model.experts if target is None else shares(target))) * model.experts
    if flagged is not None:
        excess *= flagged[:, None]
    steps = (_GAINS[: _GAINS_IN_A_STEP if step < math.inf else None, None, None] * excess).clip(-step, step)
    # Starting from half of the bias in force leaves room in a budget for what the traffic needs now.
    starts = (bias, bias / 2) if bias.any() and step < math.inf else (bias,)
    biases = np.concatenate([start - steps for start in starts]).clip(bias - step, bias + step).clip(-bound, bound)
    rounded = biases.round(5).astype(np.float32)  # as a bias file keeps it
    return [Tuning(model.layers, tau, each, cooldown) for each in (np.zeros_like(bias), *rounded)]


def evenest(tried: Sequence[Tuning], forecast: Forecast) -> Array:
    """In each layer the bias with the best ELBI, and among equals the nearest to the one in force. -> [L, E]"""
    best = 1 + np.nan_to_num(forecast.elbi[1:], nan=-np.inf).argmax(axis=0)
    return np.asarray(_biases(tried)[best, np.arange(len(best))])


def enough_elbi(baseline: Array, rows: Array) -> float:
    """The ELBI at which `rows` are as even as in the `baseline` [L, E], and need no more bias."""
    return layer_mean(elbi(baseline)[rows]) - _NEAR_BASELINE


def propose(
    tried: Sequence[Tuning], forecast: Forecast, rows: Array, model: Model, *, enough: float, budget: float
) -> Proposal | NoChange:
    """The blend of the `tried` biases that takes `rows` [L] nearest to an ELBI of `enough`, within the budget."""
    biases = _biases(tried)
    balance = np.array([_mean_elbi(each, forecast.tokens, rows, model) for each in forecast.elbi])
    moved = np.array([layer_mean(each) for each in forecast.moved])
    if not np.isfinite(balance).all():
        return NoChange("these layers gave no finite logits to fit a bias on")
    weights, at_budget = _best_blend(np.minimum(balance, enough), moved, budget)
    if biases[1].any() and not weights[1:].any():
        return Proposal(biases[0], "the traffic no longer gains from it", withdraws=True)
    before, predicted, cost = float(balance[1]), float(weights @ balance), float(weights @ moved)
    least = _WORTHWHILE_REFIT if moved[1] > _SPENT * budget else _WORTHWHILE_GAIN
    over_budget = bool(moved[1] > budget)
    if not over_budget and min(predicted, enough) - before < least:
        spent = f"the bias has reached its budget, which is to move {budget:.1%} of routing weight"
        return NoChange(
            spent if at_budget else "a bias within its limit has no more balance to give", at_budget, moved[1]
        )
    reason = f"to take ELBI from {before:.3f} to {predicted:.3f} by moving {cost:.1%} of routing weight"
    # A cut back into the budget is not meant to gain, so it is not verified.
    return Proposal(np.tensordot(weights, biases, 1), reason, before, predicted, rows, cost, at_budget, over_budget)


def verify(proposal: Proposal, live: Forecast, without: Forecast, model: Model) -> Verification:
    """`live` is the routing under the proposal, and `without` that of the same traffic under the old bias."""
    after, old = (_mean_elbi(each.elbi[0], each.tokens, proposal.rows, model) for each in (live, without))
    worked = delivered(proposal.predicted - proposal.before, after - old)
    return Verification(worked, f"ELBI is {after:.3f}, against {old:.3f} without it")


def _biases(tried: Sequence[Tuning]) -> Array:
    return np.array([tuning.bias for tuning in tried])


def _mean_elbi(values: Array, tokens: Array, rows: Array | None, model: Model) -> float:
    """Corrected for chance, so that samples of different `tokens` [L] can be compared."""
    share = model.top_k / model.experts
    return layer_mean(elbi_beyond_chance(values, tokens * share, share)[rows])


def _best_blend(balance: Array, moved: Array, budget: float) -> tuple[Array, bool]:
    """Weights [K] that sum to 1, and whether the budget keeps them from a better `balance` [K]."""
    allowed = budget * _BUDGET_MARGIN
    inside = int(np.where(moved <= allowed, balance, -np.inf).argmax())
    better = (moved > allowed) & (balance > balance[inside])
    weights = np.zeros(len(balance))
    weights[inside] = 1
    if better.any():  # The rest of the budget goes to the candidate that gains the most for the weight that it moves.
        extra = np.where(better, moved - moved[inside], np.inf)
        beyond = int(((balance - balance[inside]) / extra).argmax())
        weights[beyond] = (allowed - moved[inside]) / extra[beyond]
        weights[inside] -= weights[beyond]
    return weights, bool(better.any())
