"""The plugin's seams: against the source of each release, and out of place in a real scheduler."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from moescope.exchange.folder import Folder
from moescope.hook.engines.sglang import plugin, seams
from moescope.hook.seams import Seam
from moescope.routing.steps import MIXED
from tests.support.models import published
from tests.support.releases import missing_in
from tests.support.rigs import ROOT
from tests.support.sglang import ON_A_CPU, RELEASES, environment, in_release, tiny_checkpoint
from tests.support.vllm import reference_counts

IN_PARTS = {seam.places[0]: seam for part in seams.PARTS.values() for seam in part}
DECLARED = {name: each for name, each in vars(seams).items() if isinstance(each, Seam | seams.Field)}

# The first and the last release that have each name which not all of them have.
SPANS = {
    "RESCALE": ("1.0.1", "1.0.1"),
    "MODEL_CONTEXT": ("1.0.1", "1.0.1"),
    "SCATTERS": ("0.5.19", "1.0.1"),
    "GROUP_SLOT": ("0.5.21", "1.0.1"),
    "MEGA_GATE": ("0.5.23", "1.0.1"),
    "FINDS_SLOTS": ("0.5.23", "1.0.1"),
    "SHARED_LAYOUT": ("0.5.23", "1.0.1"),
    "IS_DRAFT": ("0.5.23", "1.0.1"),
    "OWN_BACKEND": ("0.5.23", "1.0.1"),
    "RANKS": ("0.5.18", "0.5.20"),
    "RESIDENT": ("0.5.23", "1.0.1"),
    "MOST_RESIDENT": ("1.0.1", "1.0.1"),
    "PAGED_EXPERTS": ("0.5.23", "1.0.1"),
    "MXFP4_METHOD": ("0.5.23", "1.0.1"),
    "REDUCE_PARTIALS": ("0.5.22", "1.0.1"),
}


def has(release, declared):
    ways = [declared] if isinstance(declared, Seam) else [Seam(declared.place, fields=[n]) for n in declared.names]
    return len(missing_in(f"sglang-{release}", ways)) < len(ways)


@pytest.mark.parametrize("release", RELEASES)
def test_every_supported_release_has_every_part_and_every_field(release):
    assert missing_in(f"sglang-{release}", [*IN_PARTS.values(), *seams.FIELDS]) == []


@pytest.mark.parametrize("name", DECLARED)
def test_a_name_is_in_the_releases_that_are_expected_to_have_it(name):
    first, last = map(RELEASES.index, SPANS.get(name, (RELEASES[0], RELEASES[-1])))
    assert [release for release in RELEASES if has(release, DECLARED[name])] == RELEASES[first : last + 1]


@pytest.mark.parametrize("release", RELEASES[RELEASES.index("0.5.23") :])
def test_releases_with_paged_experts_show_which_are_resident(release):
    assert missing_in(f"sglang-{release}", seams.PAGING) == []


def test_the_plugin_reaches_sglang_only_through_its_seams():
    assert f"{RELEASES[0]} to {RELEASES[-1]}" == seams.SUPPORTED
    assert set(plugin.WRAPPERS) - set(IN_PARTS.values()) == {seams.RESCALE}
    for file in Path(seams.__file__).parent.glob("*.py"):
        assert not re.search(r"^\s*(from|import) sglang", file.read_text(), re.MULTILINE), file


MOVED = [f"moved {place}" for place in IN_PARTS]
CHANGED = [f"changed {seam.places[0]}" for seam in plugin.WRAPPERS if seam.takes]
QUICK = [f"moved {seams.FILL.places[0]}", f"changed {seams.BROADCAST.places[0]}", "extended"]


@pytest.mark.rig
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cases", [QUICK, pytest.param(MOVED + CHANGED, marks=pytest.mark.slow)], ids=["some", "all"])
def test_a_scheduler_serves_on_with_a_true_message_when_a_seam_is_out_of_place(tmp_path, cases):
    model, cases = tiny_checkpoint(tmp_path / "model"), ["unwatched", *cases]
    script = ["python", "-P", ROOT / "tests/support/sglang_seams.py", tmp_path, *cases]
    command = in_release(
        RELEASES[-1], *script, "--", "--model-path", tmp_path / "model", *ON_A_CPU, "--skip-tokenizer-init"
    )
    run = subprocess.run(command, env=environment(tmp_path, MOESCOPE_STEERING=1), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    plain, *results = (json.loads((tmp_path / f"{n}/result.json").read_text()) for n in range(len(cases)))
    assert "crash" not in plain, plain["crash"]
    expected = reference_counts(model, [plain["prompt"]], plain["output"][:1])

    for number, (case, result) in enumerate(zip(cases[1:], results, strict=True), 1):
        assert result.get("output") == plain["output"], (case, result)
        kind, _, place = case.partition(" ")
        name = place.partition(":")[2]
        why = f"it has no {name}" if kind == "moved" else f"its {name} does not take"
        lost = {part for part, needed in seams.PARTS.items() if IN_PARTS.get(place) in needed}
        states = published(Folder(tmp_path / f"{number}/exchange"))
        if "counting" in lost:
            assert (result["patched"], states) == (0, []), case
            (notice,) = result["notices"]
            assert f"SGLang {RELEASES[-1]} runs unwatched, since {why}" in notice
            assert result["log"] == [f"moescope: {notice}"]
            continue
        ((reports, totals),) = ((state.reports, state.totals) for state in states)
        assert np.array_equal(totals.counts, expected) and not (reports.error or result["notices"]), case
        assert set(reports.unavailable) == lost and len(result["log"]) == len(lost), (case, result)
        assert all(why in text for text in (*reports.unavailable.values(), *result["log"])), case
        assert (why in reports.steering.refusals.get("tau", "")) == ("steering" in lost), case
        assert totals.entropy.any() != ("logits" in lost), case
        assert totals.phase_tokens[:, MIXED].any() == ("phase" in lost), case
