"""The verdict on one check."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moescope.api.check import CheckReport, CheckVerdict
from moescope.errors import MoescopeError
from moescope.health.checks.locate import Difference, first_nonfinite, locate
from moescope.health.harm import BROKEN_NATS, SUSPECT_NATS
from moescope.health.verdict import CHECK_CONDITIONS, Verdict, numbers
from moescope.routing.check import Check

_PASSING = 0.5  # of the list's end; a working model writes all of it, and a damaged one next to none
_LOST = 0.25
_SURE_NATS = 0.5  # A model with a higher loss on the copy may lose the list through rounding alone.
_SAME_NATS = 0.02  # bfloat16 moves the loss by less than a quarter of this

_NOT_ROUNDING = "The model computes otherwise than the reference, and not by rounding."
_PAST_THE_ROUTERS = "Every router agrees with the reference, so look at the last layer, the output or decoding."


def require_comparable(check: Check, reference: Check) -> None:
    ours, theirs = check.model, reference.model
    shared = min(len(ours.layers), len(theirs.layers))
    whole = [each for each in (check, reference) if each.generated is not None]
    longest = max(len(ours.layers), len(theirs.layers))
    if (
        ours.experts != theirs.experts
        or ours.layers[:shared] != theirs.layers[:shared]
        or any(len(each.model.layers) < longest for each in whole)
    ):
        shapes = (f"{len(model.layers)} routed layers of {model.experts} experts" for model in (theirs, ours))
        raise MoescopeError("the reference is of another model: it has {}, and this one {}".format(*shapes))
    if _nonfinite_loss(reference) or first_nonfinite(reference.sketches):
        raise MoescopeError("the reference is of a broken model, whose values are not finite; make another")
    if check.input != reference.input:
        raise MoescopeError("the reference has other tokens for the check's text, so the tokenizer is not the same")


def fails_list(check: Check) -> bool:
    return check.repeated is not None and check.repeated < _PASSING


def judge_check(check: Check, reference: Check | None) -> CheckReport:
    """Raises MoescopeError for a reference of another model."""
    report = CheckReport("unknown", "", loss=check.text_loss, repeated=check.repeated, layers=check.model.layers)
    if reference is not None:
        require_comparable(check, reference)
        report.reference_loss = reference.text_loss
    if nonfinite := first_nonfinite(check.sketches):
        return _blaming(report, "broken", "The model computes values that are not finite.", check, nonfinite)
    difference = Difference(np.empty(0), False)
    if reference is not None:
        difference = locate(check, reference)
        report.layers = check.model.layers[: len(difference.levels)]
        report.errors = [round(float(level), 5) if np.isfinite(level) else None for level in difference.levels]
    if _nonfinite_loss(check):
        return _blaming(report, "broken", "The model's output is not finite.", check, difference)
    if reference is None:
        return _alone(report, check)
    if harm := _harm(check, reference, difference):
        return _blaming(report, *harm, check, difference)
    if difference.experts or difference.deep or difference.rerouted:
        return _blaming(report, "suspect", _NOT_ROUNDING, check, difference)
    rise = _rise(check.text_loss, reference.text_loss)
    if difference.beyond_noise or (abs(rise) > _SAME_NATS and not check.speculative and _exact(check, reference)):
        told = "and is no worse" if None not in (report.loss, report.reference_loss) else "as rounding would make it"
        return replace(report, verdict="changed", summary=f"The model differs from the reference, {told}.")
    if not np.isfinite(difference.levels).any() and None in (report.loss, report.reference_loss):
        return replace(report, summary="Neither the routers' logits nor the loss could be compared.")
    return replace(report, verdict="same", summary="The model computes as the reference does.")


def verdict_of(report: CheckReport) -> Verdict | None:
    """The condition that a report raises, if any. Its value is the rise in loss."""
    if (condition := f"model_{report.verdict}") not in CHECK_CONDITIONS:
        return None
    severity, advice = CHECK_CONDITIONS[condition]
    layers = () if report.layer is None else (report.layer,)
    rise = np.nan if report.loss is None or report.reference_loss is None else report.loss - report.reference_loss
    limit = BROKEN_NATS if report.verdict == "broken" else SUSPECT_NATS
    return Verdict(condition, severity, layers, tuple(sorted(report.experts)), rise, limit, report.summary, advice)


def _alone(report: CheckReport, check: Check) -> CheckReport:
    if fails_list(check):
        return replace(report, verdict="suspect", summary=f"The model {_lost_list(check)}. There is no reference.")
    return replace(report, summary="Nothing was found, and there is no reference to compare with.")


def _harm(check: Check, reference: Check, difference: Difference) -> tuple[CheckVerdict, str] | None:
    lost = fails_list(check) and reference.repeated == 1 and (reference.copy_loss or 0) < _SURE_NATS
    text, copy = _rise(check.text_loss, reference.text_loss), _rise(check.copy_loss, reference.copy_loss)
    if check.speculative and not difference.beyond_noise and not lost:
        return None
    worse = f"The loss has risen from {reference.text_loss:.2f} to {check.text_loss:.2f} nats a token." if text else ""
    if text >= BROKEN_NATS:
        return "broken", worse
    if lost:
        # Moderate harm can derail it too. If the same list was no trouble in the prompt, decoding itself is broken.
        ruined = (check.repeated or 0) <= _LOST and not SUSPECT_NATS <= copy < BROKEN_NATS
        return "broken" if ruined else "suspect", f"The model {_lost_list(check)}."
    if text >= SUSPECT_NATS:
        return "suspect", worse
    if copy >= SUSPECT_NATS and (reference.copy_loss or 0) < _SURE_NATS:
        return "suspect", f"The loss on a repeated list has risen by {copy:.2f} nats a token."
    return None


def _blaming(
    report: CheckReport, verdict: CheckVerdict, what: str, check: Check, difference: Difference
) -> CheckReport:
    if difference.row is None:
        where = f" {_PAST_THE_ROUTERS}" if np.isfinite(difference.levels).any() else ""
        return replace(report, verdict=verdict, summary=what + where)
    layer, experts = check.model.layers[difference.row], list(difference.experts)
    if difference.rerouted:
        where = (
            f"in layer {layer}, whose router has the same logits but chooses otherwise in {difference.rerouted:.0%} of "
            "the routes, so look at its correction bias and its top-k kernel"
        )
    elif experts:
        where = f"in layer {layer}, in the tokens of {numbers('expert', sorted(experts))}"
    elif difference.row == 0:
        where = f"in layer {layer} or before it" if difference.exact else f"in layer {layer} or next to it"
    else:
        where = f"in layer {layer}" + ("" if difference.exact else ", or before the next layer's router")
    return replace(report, verdict=verdict, summary=f"{what} It starts {where}.", layer=layer, experts=experts)


def _rise(now: float | None, before: float | None) -> float:
    return 0.0 if now is None or before is None else now - before


def _exact(*checks: Check) -> bool:
    """Whether repeats of them agree so well that a small change of the loss means something."""
    return all(check.noise.max() < 0.01 for check in checks)


def _nonfinite_loss(check: Check) -> bool:
    return check.loss is not None and not np.isfinite(check.loss).all()


def _lost_list(check: Check) -> str:
    return f"cannot repeat a list of words: it wrote {check.repeated:.0%} of its end"
