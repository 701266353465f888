from dataclasses import replace

import pytest

from moescope.errors import MoescopeError
from moescope.health.checks.references import References
from tests.support.made_up_checks import made_up, with_faulty_expert


def verdicts(*checks, references=None):
    """Of checks in a row. One may come with the digest of a tuning."""
    references, before, found = references or References(), None, []
    for each in checks:
        check, tuning = each if isinstance(each, tuple) else (each, "")
        report = references.judge(check, tuning, before)
        before = before if tuning else report
        references = references.after(check, tuning, report)
        found.append(report.verdict)
    return " ".join(found)


GOOD, ROUNDED, RUINED = made_up(), made_up(noise=0.1), made_up(noise=0.5, loss=5, repeats=False)
EXPERT, STEERED = with_faulty_expert(GOOD, 8, 5), made_up(noise=0.3, loss=3.5)


def test_a_harmless_change_becomes_the_reference_and_a_harmful_one_never():
    assert verdicts(GOOD, ROUNDED, ROUNDED) == "unknown changed same"
    assert verdicts(GOOD, EXPERT, EXPERT, RUINED, RUINED, GOOD) == "unknown suspect suspect broken broken same"


def test_a_model_that_fails_from_the_start_stays_suspect_until_a_better_one_comes():
    assert verdicts(RUINED, RUINED, GOOD, GOOD, RUINED) == "suspect suspect unknown same broken"


def test_steering_is_not_blamed_on_the_weights_but_damage_under_it_is_found():
    assert verdicts(GOOD, (STEERED, "a"), (STEERED, "a"), GOOD) == "unknown unknown unknown same"
    damaged = with_faulty_expert(STEERED, 8, 5)
    assert verdicts(GOOD, (STEERED, "a"), (damaged, "a"), (STEERED, "a")) == "unknown unknown suspect unknown"
    assert verdicts(GOOD, (STEERED, "a"), (ROUNDED, "b")) == "unknown unknown unknown"


def test_steering_hides_no_earlier_fault_unless_it_mends_the_loss():
    assert verdicts(GOOD, EXPERT, (ROUNDED, "a")) == "unknown suspect suspect"
    assert verdicts(GOOD, RUINED, (STEERED, "a"), (ROUNDED, "b")) == "unknown broken broken unknown"


def test_a_pinned_reference_never_changes_and_must_fit():
    pinned = References(GOOD, pinned=True)
    assert verdicts(ROUNDED, ROUNDED, references=pinned) == "changed changed"
    with pytest.raises(MoescopeError, match="another model"):
        verdicts(made_up(layers=4), references=pinned)
    assert verdicts(GOOD, made_up(layers=4), made_up(layers=4)) == "unknown unknown same"


def test_a_reference_without_a_loss_gives_way_to_one_with_it():
    assert verdicts(replace(GOOD, loss=None), GOOD, made_up(loss=4)) == "unknown same broken"


def test_a_second_check_must_confirm_the_first_and_measures_the_noise():
    def confirmed(*checks):
        return References(GOOD).confirm(checks, "", None)[1].verdict

    assert (confirmed(RUINED, GOOD), confirmed(RUINED, RUINED)) == ("same", "broken")
    assert (confirmed(ROUNDED, made_up(noise=0.1, seed=2)), confirmed(ROUNDED, ROUNDED)) == ("same", "changed")
