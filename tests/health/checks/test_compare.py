from dataclasses import replace

import numpy as np
import pytest

from moescope.health.checks.compare import judge_check, verdict_of
from tests.support.made_up_checks import made_up, with_faulty_expert


def found(check, reference):
    report = judge_check(check, reference)
    return report.verdict, report.layer, report.experts


def differing_from(row, size=0.2):
    check, other = made_up(), made_up(noise=size)
    check.sketches.logits[row:] = other.sketches.logits[row:]
    return check


@pytest.mark.parametrize(
    ("loss", "verdict", "condition"),
    [
        (1.5, "changed", "info"),
        (2.01, "same", None),
        (2.1, "changed", "info"),
        (2.25, "suspect", "warning"),
        (3.1, "broken", "critical"),
        (np.nan, "broken", "critical"),
    ],
)
def test_the_loss_decides_how_bad_it_is(loss, verdict, condition):
    report = judge_check(made_up(loss=loss), made_up())
    assert (report.verdict, report.layer) == (verdict, None)
    assert (verdict_of(report) and verdict_of(report).severity) == condition


def test_one_expert_of_a_large_model_is_found_in_the_noise_of_bfloat16_and_the_noise_alone_never():
    size = {"layers": 58, "experts": 256, "top_k": 8, "noise": 0.007}
    reference = made_up(**size)
    assert {found(made_up(**size, seed=seed), reference)[0] for seed in range(2, 8)} == {"same"}
    assert found(with_faulty_expert(made_up(**size, seed=9), 40, 77, 0.04), reference) == ("suspect", 43, [77])


def test_a_difference_is_rounding_in_the_first_layers_and_suspect_in_deep_ones():
    assert found(differing_from(1), made_up()) == ("changed", None, [])
    report = judge_check(differing_from(9), made_up())
    assert (report.verdict, report.layer, report.experts) == ("suspect", 11, [])
    assert "layer 11, or before the next layer's router" in report.summary


def test_a_router_with_other_weights_is_blamed_itself():
    check = differing_from(9)
    digests = (*check.model.digests[:9], "other", *check.model.digests[10:])
    assert found(replace(check, model=replace(check.model, digests=digests)), made_up()) == ("suspect", 12, [])


def test_no_expert_is_blamed_whose_own_output_is_as_it_was():
    outputs = made_up().sketches.logits[..., :2]
    pair = with_faulty_expert(differing_from(9, 0.2), 8, 5, 0.8), made_up()
    assert found(*pair) == ("suspect", 11, [5])
    assert found(*(replace(each, sketches=replace(each.sketches, outputs=outputs)) for each in pair)) == (
        "suspect",
        12,
        [],
    )


def test_measured_noise_widens_what_is_the_same():
    assert found(made_up(noise=0.1), made_up())[0] == "changed"
    assert found(made_up(noise=0.1), replace(made_up(), noise=np.full(16, 0.1)))[0] == "same"


def test_a_part_of_the_tokens_is_enough_and_none_leaves_the_loss():
    check = differing_from(9)
    check.sketches.seen[:, np.arange(check.sketches.seen.shape[1]) % 8 > 0] = False
    assert found(check, made_up()) == ("suspect", 11, [])
    check.sketches.seen[:] = False
    assert found(check, made_up())[0] == "same"
    assert found(replace(check, loss=None), made_up())[0] == "unknown"


def test_under_speculative_decoding_a_bad_loss_alone_is_not_believed():
    assert found(made_up(loss=9, speculative=True), made_up())[0] == "same"
    assert found(made_up(loss=9, speculative=True, repeats=False), made_up())[0] == "broken"
    assert found(made_up(loss=9, speculative=True, noise=0.5), made_up())[0] == "broken"


def test_the_list_counts_only_where_the_reference_could_repeat_it():
    assert found(replace(made_up(repeats=False), loss=None), made_up())[0] == "broken"
    assert found(made_up(repeats=False), made_up(repeats=False))[0] == "same"
    assert [found(made_up(repeats=repeats), None)[0] for repeats in (True, False)] == ["unknown", "suspect"]


@pytest.mark.parametrize(("experts", "held"), [(32, range(8, 16)), (256, range(96, 128))])
def test_all_experts_of_one_rank_are_named_though_none_stands_out_alone(experts, held):
    reference, other = (made_up(experts=experts, top_k=8, noise=0.007, seed=seed) for seed in (1, 2))
    report = judge_check(with_faulty_expert(other, 8, held), reference)
    assert (report.verdict, report.layer, sorted(report.experts)) == ("suspect", 11, list(held))


@pytest.mark.parametrize(
    ("tokens", "wanted"), [(slice(0, None, 10), ("same", None, [])), (slice(None), ("suspect", 8, []))]
)
def test_other_choices_from_the_same_logits_are_suspect_unless_ties_explain_them(tokens, wanted):
    check = made_up()
    check.sketches.ids[5, tokens, 3] = check.sketches.ids[5, tokens, 0]
    assert found(check, made_up()) == wanted
