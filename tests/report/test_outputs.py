import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from moescope.formats import Routes, write_trace
from tests.support.commands import DEMO, moescope, refusal, reported
from tests.support.traffic import Router, collapsed

NAME = "</title><img src=x onerror=\"document.title='ran'\">[bold red]`x`[/]\x1b[2J\n"
SHOWN = NAME.replace("\x1b", "\\x1b").replace("\n", "\\n")


@pytest.fixture
def odd(tmp_path):
    """A trace with a collapsed layer, whose file and model have names that look like markup."""
    stream, path = collapsed(Router(4, 16, 2).traffic(4096), 3), tmp_path / "<b id=x>[red]'\".npz"
    write_trace(path, replace(stream.model, name=NAME, layers=(2, 3, 4, 7)), [Routes(stream.ids)])
    return path


def test_the_terminal_shows_every_part_of_the_demo_trace():
    report, text = reported(DEMO), moescope("report", DEMO).out
    # Granite's model card gives 1.3B parameters, of which 400M are active.
    assert report["activation_ratios"] == pytest.approx({"routed": 0.226, "active": 0.321, "flops": 0.321}, abs=0.001)
    for part in (
        "No fault found",
        "32.1%",
        f"{report['mean']['router_entropy']:.2f}",
        "Overflow by",
        "Expert cache",
        "Planned",
    ):
        assert part in text


def test_names_stay_text_in_the_terminal(odd):
    text = moescope("report", odd, "--baseline", odd).out
    assert text.splitlines()[0] == SHOWN
    assert odd.name in text
    assert "\x1b" not in text
    assert reported(odd)["model"]["name"] == NAME


def test_the_page_loads_nothing_draws_the_heatmap_and_keeps_names_as_text(odd, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("missing: chromium")
    from playwright.sync_api import sync_playwright

    out = tmp_path / "report.html"
    assert moescope("report", odd, "--baseline", odd, "--html", out).out.startswith("Critical: router collapse")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, loaded, errors = browser.new_page(), [], []
        page.on("request", lambda request: loaded.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(out.as_uri())
        assert page.text_content("h1") == SHOWN
        assert page.title() == f"{SHOWN}: routing report"
        assert odd.name in page.text_content("#drift")
        assert page.locator("img, b").count() == 1
        heatmap = page.locator("#heatmap")
        assert heatmap.evaluate("map => [map.naturalWidth, map.naturalHeight]") == [16, 4]
        heatmap.hover(position={"x": 3, "y": heatmap.bounding_box()["height"] - 3})
        assert page.text_content("#cell") == "Layer 7, expert 0: 4,096 routes, 8.00 times the mean."
        assert ([url for url in loaded if not url.startswith("data:")], errors) == ([out.as_uri()], [])


def test_the_page_never_replaces_its_input_and_a_bad_place_is_named(odd, tmp_path):
    assert "would overwrite" in refusal("report", odd, "--html", odd)
    assert "No such file" in refusal("report", odd, "--html", tmp_path / "absent" / "report.html")


def test_a_model_too_large_for_the_planner_is_still_reported(tmp_path):
    np.savez(tmp_path / "t.npz", ids=np.ones((1, 512, 1), int), num_experts=2048)
    report = reported(tmp_path / "t.npz")
    assert (len(report["layers"]), report["placements"]) == (512, [])
    assert "No placement was planned" in report["notes"][-1]


@pytest.mark.parametrize("html", [False, True])
def test_only_the_page_imports_the_template_engine(tmp_path, html):
    command = [sys.executable, "-X", "importtime", "-m", "moescope", "report", DEMO]
    done = subprocess.run(command + ["--html", tmp_path / "r.html"] * html, capture_output=True, text=True, check=True)
    assert ("jinja2" in done.stderr) == html
