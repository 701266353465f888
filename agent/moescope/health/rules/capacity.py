"""The rules on routes that find no room: those that the engine drops, and those that miss the expert cache."""

from __future__ import annotations

import numpy as np

from moescope.health.rules.view import View, above
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings


def dropped_routes(now: View, settings: ConditionSettings, held: Array) -> Finding:
    share = now.only(ratio(now.tally.dropped, now.tally.droppable))
    text = "{value:.1%} of routes are dropped, above {threshold:.0%}"
    return Finding(above(share, settings.overflow, settings, held), share, settings.overflow, text, actionable=True)


def cache_misses(now: View, settings: ConditionSettings, held: Array) -> Finding:
    """Judged on the whole model, since one size serves all layers."""
    misses, lookups = now.only(now.tally.cache_misses), now.only(now.tally.cache_lookups)
    share, whole = ratio(misses, lookups), float(ratio(np.nansum(misses), np.nansum(lookups)))
    limit = settings.cache_misses * (1 - settings.hysteresis * bool(held.any()))
    text = "{value:.1%} of routes miss the expert cache, above {threshold:.0%}"
    return Finding(np.logical_and(share > limit, whole > limit), share, settings.cache_misses, text, actionable=True)
