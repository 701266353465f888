"""Whether a change has made a pod worse. Each function gives the reason in words, or else nothing."""

import numpy as np

from moescope.api.check import CheckReport
from moescope.health.harm import SUSPECT_NATS
from moescope.routing.measures import layer_mean, mean_entropy, ratio, sharpness
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.routing.tuning import Forecast
from moescope.settings.conditions import ConditionSettings
from moescope_rebalance.temperature import HARMFUL_LOSS

_LOST_LIST = 0.5  # A working model writes all of the list's end, and a damaged one next to none.
_GROWTH = 1.5  # Misses and drops vary with the traffic, but not by this factor between two measurements in a row.
_FEWEST_TOKENS = 256  # The hook samples the logits of about one token in eight.
_LEAST_VARIETY = 0.1  # Text has about one new token in three, and a phrase that repeats far fewer.


def in_check(before: list[CheckReport], after: list[CheckReport]) -> str:
    """Steering moves every router's logits, so only the output can tell."""
    earlier = {report.replica: report for report in before}
    for new in after:
        old = earlier.get(new.replica, new)
        if old.loss is not None and new.loss is not None and not new.loss - old.loss < SUSPECT_NATS:
            return f"the loss on the check rose from {old.loss:.2f} to {new.loss:.2f} nats a token"
        if old.repeated is not None and new.repeated is not None and new.repeated < old.repeated * _LOST_LIST:
            return "the model can no longer repeat the check's list of words"
    return ""


def in_entropy(before: Tally, after: Tally, usual: Array | None, limits: ConditionSettings) -> str:
    """`usual` [L] is the baseline's entropy. A change that brings the entropy nearer to it is no worse.

    A few tokens, or repeated ones, have an unusual entropy in a healthy router too, and so prove nothing.
    """
    if after.tokens.max() < _FEWEST_TOKENS or ratio(after.distinct.sum(), after.inputs.sum()) < _LEAST_VARIETY:
        return ""
    old, new = mean_entropy(before), mean_entropy(after)
    usual = old if usual is None else np.where(np.isnan(usual), old, usual)
    experts = after.counts.shape[1]
    was, now = (abs(layer_mean(sharpness(each, experts) - sharpness(usual, experts))) for each in (old, new))
    if now > limits.entropy_shift + np.nan_to_num(was):
        return f"router entropy went to {layer_mean(new):.3f} nats, against the usual {layer_mean(usual):.3f}"
    return ""


def in_misses_and_drops(before: Tally, after: Tally, limits: ConditionSettings) -> str:
    for what, part, whole, limit in (
        ("cache misses", "cache_misses", "cache_lookups", limits.cache_misses),
        ("dropped routes", "dropped", "droppable", limits.overflow),
    ):
        was, now = (float(ratio(getattr(each, part).sum(), getattr(each, whole).sum())) for each in (before, after))
        if now > limit and now > was * _GROWTH:
            return f"{what} rose from {was:.1%} to {now:.1%}"
    return ""


def in_balance(forecast: Forecast) -> str:
    """Of a dry run with the old tuning and the new one, on the same tokens.

    Live ELBI would not do: it differs more between two requests than any change moves it.
    """
    old, new = map(layer_mean, forecast.elbi)
    return f"a dry run takes ELBI from {old:.3f} to {new:.3f}" if new < old - HARMFUL_LOSS else ""
