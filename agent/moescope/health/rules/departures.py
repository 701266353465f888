"""Tells a fault from a change of traffic, by comparing a window with a reference.

Tokens of one request route alike, so counting statistics say little about how far healthy load can move. Each rule
therefore measures that in the window itself, on something that its fault leaves alone, and asks for a contrast:

    fault             what it leaves alone                 what traffic does to that
    dead experts      no other expert loses load           many lose some
    hot expert        no other expert gains load           many gain some
    imbalance         other layers' spread, and the input  narrows all layers, and the input too
    entropy shift     the routes, and layers move alike    moves the routes, and each layer differently
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moescope.health.rules.dead_experts import dead_experts
from moescope.health.rules.view import USUAL_VARIETY, View, load_on, narrower_input, quantile, raised_to_upper_quartile
from moescope.health.verdict import Finding
from moescope.routing import measures
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MANY_LAYERS = 8  # This many layers do not shift alike by chance.
MIN_GROWTH = 1.6  # A busy expert that grows by less than this factor has only met its kind of text.
MIN_LEAD = 0.32  # The least gain in arcsin(sqrt(rate)): from no tokens to 10%, or from 25% to 56%.
PASSING_DISCOUNT = 3  # Other experts' gains that do not last the whole window say less about traffic, by this factor.
SAME_VARIETY = 0.9  # Two inputs whose varieties are within this ratio are alike, even if both are repetitive.


def hot_expert(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    """One expert has gained far more than any runner-up, in its own layer or in most others."""
    limit = np.maximum(usual.rates + settings.hot_gain, MIN_GROWTH * usual.rates)
    if limit.shape[1] < 2 or not (now.rates > limit).any():
        return None
    # A mix of requests heats experts by turns and a fault does so all the time, so an expert's gain is taken from its
    # idlest quarter of the window. Rates are compared as arcsin(sqrt(rate)), where chance moves all of them alike.
    lasting, overall, before = np.arcsin(np.sqrt(np.clip([now.least_rates(), now.rates, usual.rates], 0, 1)))
    rows, leader = np.arange(len(before)), (lasting - before).argmax(axis=1)
    leaders = np.arange(before.shape[1]) == leader[:, None]
    steady, by_turns = (
        raised_to_upper_quartile(np.where(leaders, 0, angles - before).max(axis=1)) for angles in (lasting, overall)
    )
    lead, rate, limit = (lasting - before)[rows, leader], now.rates[rows, leader], limit[rows, leader]
    strength = np.where(rate > limit, lead / (MIN_LEAD + settings.contrast * steady + by_turns / PASSING_DISCOUNT), 0)
    return Finding(
        (strength > 1) & ~narrower_input(now, usual, strength > 1),
        rate,
        limit,
        "{value:.0%} of tokens go to {experts}, against {usual:.0%} before",
        leaders,
        usual.rates[rows, leader],
        strength=strength,
    )


def expert_imbalance(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    """A layer has lost much of its spread, though the other layers have not, or though the input is as varied."""
    lost = 1 - ratio(now.spread, usual.spread)
    if not (lost > settings.imbalance_loss).any():
        return None
    alone = lost > settings.imbalance_loss + settings.contrast * quantile(np.abs(lost), 0.5)
    # Varied nonsense, such as Base64, narrows all layers too, but not halfway from the limit to a collapse.
    most = quantile(lost, 0.5) > (1 + settings.imbalance_loss) / 2
    varied = most & (now.variety >= USUAL_VARIETY * usual.variety) & (lost > settings.imbalance_loss)
    return Finding(
        alone | varied,
        now.spread,
        usual.spread * (1 - settings.imbalance_loss),
        "load has narrowed to a spread of {value:.2f}, from {usual:.2f}",
        usual=usual.spread,
        actionable=True,
        strength=lost,
    )


def entropy_shift(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    """All layers have shifted alike, or some far more than layers differ, and by more than their routes have."""
    shift = now.sharpness - usual.sharpness
    floor = settings.entropy_shift + np.sqrt(ratio(1, now.tally.sampled) + ratio(1, usual.tally.sampled))
    if not (np.abs(shift) > floor).any():
        return None
    common = quantile(shift, 0.5)
    scatter = settings.contrast * quantile(np.abs(shift - common), 0.5)
    limit = floor + np.sqrt(measures.drift(now.rates, usual.rates))
    together = abs(common) > max(quantile(np.where(np.isnan(shift), np.nan, limit), 0.5), scatter)
    strength = np.abs(shift) / (floor if together else limit + scatter)
    # A few repeated tokens have an unusual entropy in a healthy router too, so repetitive input proves nothing.
    fewer, more = np.minimum(now.variety, usual.variety), np.maximum(now.variety, usual.variety)
    unanimous = together and np.isfinite(shift).sum() >= MANY_LAYERS
    repetitive = fewer < (np.minimum(settings.min_variety, SAME_VARIETY * more) if unanimous else USUAL_VARIETY * more)
    edge = usual.sharpness + np.sign(shift) * settings.entropy_shift
    return Finding(
        (strength > 1) & ~repetitive,
        now.entropy,
        np.log(now.rates.shape[1]) / (1 + np.exp(edge)),
        "router entropy is {value:.3f} nats, against {usual:.3f} before",
        usual=usual.entropy,
        actionable=True,
        strength=strength,
    )


@dataclass(frozen=True)
class Departure:
    """A fault stays reported until its own measure, `level`, recovers, even if traffic changes."""

    find: Callable[[View, View, ConditionSettings], Finding | None]
    level: Callable[[View, Array], Array]  # takes a window and the faulty experts [L, E], and gives [L]
    lasting: float = 0.5  # The fault holds while the level is beyond this share of the way from usual to worst.


DEPARTURES = {
    "entropy_shift": Departure(entropy_shift, lambda now, _: now.entropy),
    "dead_experts": Departure(dead_experts, load_on, lasting=0.98),  # Any real load shows that they are alive.
    "hot_expert": Departure(hot_expert, lambda now, experts: (now.rates * experts).sum(axis=1)),
    "expert_imbalance": Departure(expert_imbalance, lambda now, _: now.spread),
}
