import math

import numpy as np
import pytest

from moescope.formats import Routes, open_routing, write_trace
from moescope.formats.trace import NO_LOSS
from tests.support.commands import moescope, refusal, reported
from tests.support.traffic import Router

HEALTHY = Router(6, 32, 4).traffic(4096)
FIRST = np.random.default_rng(0).random(4096) < 0.5
LOSS = 1 + np.random.default_rng(1).exponential(2, 4096)
NOISE = np.random.default_rng(2).uniform(-0.5, 0.5, 4096)
GATE = "--fail-on", "warning", "--require-verdict", "--require-perplexity"


@pytest.fixture
def saved(tmp_path):
    def saved(name, loss, prompt=b"prompt", ids=HEALTHY.ids):
        tokens = len(ids if loss is None else loss)
        write_trace(tmp_path / name, HEALTHY.model, [Routes(ids[:tokens], None, FIRST[:tokens], loss, prompt)])
        return tmp_path / name

    return saved


@pytest.fixture
def pair(saved):
    return lambda after, before=LOSS: (saved("after", after), "--baseline", saved("before", before))


def held(*arguments):
    return [(held["condition"], held["severity"]) for held in reported(*arguments)["conditions"]]


def changed(values, where, value):
    values = values.copy()
    values[where] = value
    return values


@pytest.mark.parametrize(
    ("rise", "conditions", "status"),
    [
        (0, [], 0),
        (NOISE, [("model_changed", "info")], 0),
        (NOISE - 0.4, [("model_changed", "info")], 0),
        (NOISE + 0.13, [("model_changed", "info")], 0),
        (NOISE + 0.17, [("model_suspect", "warning")], 1),
        (NOISE + 0.95, [("model_suspect", "warning")], 1),
        (NOISE + 1.05, [("model_broken", "critical")], 1),
    ],
)
def test_the_rise_in_loss_decides_the_gate(pair, rise, conditions, status):
    arguments = pair(LOSS + rise)
    assert held(*arguments) == conditions
    assert moescope("report", *arguments, *GATE).status == status
    assert moescope("report", *arguments, "--fail-on", "warning").status == status


def test_every_form_shows_perplexity_before_and_after(pair, tmp_path):
    arguments = pair(changed(LOSS + 0.5, np.s_[::64], NO_LOSS), changed(LOSS, np.s_[::64], NO_LOSS))
    before = math.exp(np.delete(LOSS, np.s_[::64]).mean())
    after, found = before * math.exp(0.5), reported(*arguments)["perplexity"]
    assert [found[key] for key in ("tokens", "before", "after", "rise")] == pytest.approx([4032, before, after, 0.5])
    sentence = f"Perplexity {before:.2f} before and {after:.2f} after, on the same 4,032 tokens."
    assert sentence in moescope("report", *arguments).out
    moescope("report", *arguments, "--html", tmp_path / "page.html")
    assert sentence in (tmp_path / "page.html").read_text()
    assert f"Perplexity {after:.2f} on 4,032 tokens." in moescope("report", arguments[0]).out


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_nonfinite_loss_is_harm_with_or_without_a_baseline(pair, value):
    after, _, before = arguments = pair(changed(LOSS, 7, value))
    assert held(*arguments) == held(after) == [("model_broken", "critical")]
    assert "before and not finite after" in moescope("report", *arguments).out
    assert held(before, "--baseline", after) == []
    assert "baseline's own loss is not finite" in moescope("report", before, "--baseline", after, *GATE).err


def test_a_loss_too_large_for_a_perplexity_is_still_judged(pair):
    assert held(*pair(LOSS + 1e30)) == [("model_broken", "critical")]


def test_one_huge_loss_does_not_hide_the_rise_of_all_others(pair):
    assert held(*pair(changed(LOSS + 0.5, 7, 1e6))) == [("model_suspect", "warning")]


@pytest.mark.parametrize(
    ("rise", "why"),
    [
        (np.tile([1.2, -0.8], 20), "may or may not"),
        (np.tile([1, -1], 20), "may or may not"),
        (np.ones(3), "needs 32 tokens"),
    ],
)
def test_noise_on_a_short_input_is_no_failure_and_no_proof(pair, rise, why):
    arguments = pair(LOSS[: len(rise)] + rise, LOSS[: len(rise)])
    assert held(*arguments) == []
    lenient, strict = (moescope("report", *arguments, *gate) for gate in (GATE[:2], GATE[-1:]))
    assert (lenient.status, strict.status) == (0, 1)
    assert why in lenient.err
    assert why in strict.err


def test_the_same_noise_on_a_long_input_does_not_hide_the_rise(pair):
    assert held(*pair(LOSS + np.tile([1.2, -0.8], 2048))) == [("model_suspect", "warning")]


@pytest.mark.parametrize(
    ("loss", "prompt", "why"),
    [(LOSS, b"other", "different tokens"), (LOSS, None, "no `input_digest`"), (None, None, "baseline holds no loss")],
)
def test_what_cannot_be_compared_is_said_and_fails_only_the_strict_gate(saved, loss, prompt, why):
    arguments = saved("after", LOSS + 3), "--baseline", saved("before", loss, prompt)
    report = reported(*arguments)
    assert report["conditions"] == []
    assert not {"before", "loss_before", "rise"} & set(report["perplexity"])
    assert any(why in note for note in report["notes"])
    assert [moescope("report", *arguments, *gate).status for gate in (GATE[:3], GATE)] == [0, 1]


def test_answers_of_other_lengths_do_not_shift_the_pairs(pair):
    after, before = (np.insert(LOSS[:3000], [at] * count, NO_LOSS) for at, count in ((10, 5), (2000, 900)))
    after, _, before = arguments = pair(after, before)
    assert reported(*arguments)["perplexity"]["mean_change"] == 0
    for path in (after, before):
        chunks = list(open_routing(path).losses(512))
        assert [len(chunk) for chunk in chunks] == [512] * 5 + [440]
        assert np.concatenate(chunks) == pytest.approx(LOSS[:3000])


def test_bad_input_gets_one_line(pair, tmp_path):
    assert "must not be negative" in refusal("report", *pair(-LOSS))
    assert "unequal numbers of losses" in refusal("report", *pair(LOSS[:3000]))
    assert "needs a --baseline" in refusal("report", tmp_path / "after", "--require-perplexity")
    for name, values in {"next_token_loss": LOSS[:9], "input_digest": np.zeros(3, np.uint8)}.items():
        np.savez(tmp_path / "own.npz", ids=HEALTHY.ids, num_experts=32, **{name: values})
        assert f"{name} must be" in refusal("report", tmp_path / "own.npz")


def test_without_a_loss_only_far_more_changed_routes_than_rounding_gives_are_a_warning(saved):
    def against_healthy(tokens_moved, loss=None, prompt=None, tokens=4096):
        ids = changed(HEALTHY.ids, np.s_[:tokens_moved], HEALTHY.ids[:tokens_moved][::-1])
        before = saved("before", loss, prompt and b"prompt", HEALTHY.ids[:tokens])
        return held(saved("after", loss, prompt, ids[:tokens]), "--baseline", before)

    assert against_healthy(600) == [("drift", "info")]
    assert against_healthy(4096) == [("model_suspect", "warning"), ("drift", "info")]
    assert against_healthy(4096, tokens=100) == [("drift", "info")]
    assert against_healthy(4096, prompt=b"other") == []
    assert against_healthy(4096, LOSS, b"prompt") == [("drift", "info")]
