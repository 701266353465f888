"""The report's HTML file in a browser."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from moescope.formats import Routes, write_trace
from tests.support.browser import (
    DESKTOP,
    IN_FIREFOX,
    PHONE,
    assert_accessible,
    assert_nothing_sticks_out,
    colours,
    launched,
    opened,
    press,
    press_cell,
)
from tests.support.commands import moescope
from tests.support.traffic import Router, collapsed

NAME = "</script></title><!--<img src=x onerror=\"document.title='ran'\">`x`"
LAYERS, EXPERTS = range(2, 14), 16
FAULTY_ROW = 5


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a trace whose layer 7 collapses in its middle third, against a healthy one."""
    home, router = tmp_path_factory.mktemp("report"), Router(len(LAYERS), EXPERTS, 2)
    faulty = router.traffic(4096) + collapsed(router.traffic(4096), FAULTY_ROW) + router.traffic(4096)
    files = {home / "<b id=x>'\".npz": faulty, home / "yesterday.npz": router.traffic(8192)}
    for path, stream in files.items():
        write_trace(path, replace(stream.model, name=NAME, layers=tuple(LAYERS)), [Routes(stream.ids)])
    run, baseline = files
    said = moescope("report", run, "--baseline", baseline, "--html", home / "report.html").out
    assert said.startswith("Critical: router collapse")
    return (home / "report.html").as_uri(), np.bincount(faulty.ids[:, FAULTY_ROW].ravel())


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_fault_is_marked_and_shown_in_time_and_nothing_is_hidden(browser, report, size):
    url, counts = report
    with opened(browser, url, size) as page:
        expect(page.locator("h1")).to_have_text(NAME)
        assert page.title() == f"Critical: router collapse · {NAME}"
        assert page.locator("img, b").count() == 1  # the icon
        expect(page.locator("#layers tr:has(.pill) td").first).to_have_text("7 router collapse")
        assert page.locator("#layers .pill").count() == 1

        press_cell(page, FAULTY_ROW, 1, len(LAYERS), EXPERTS)
        expect(page.locator("#readout")).to_contain_text(f"Layer 7, expert 1: {counts[1]:,} routes")
        expect(page.locator("#readout")).to_contain_text(re.compile("its baseline of .* router collapse"))
        expect(page.locator("#readout")).to_be_in_viewport()
        press(page, "#findings >> text=Show layer 7")
        expect(page.locator("#window")).to_contain_text(re.compile("Only tokens [56],"))
        expect(page.locator("#spread strong")).to_have_text("0.000")
        page.locator("#moment").press("Home")
        expect(page.locator("#spread strong")).to_have_text(re.compile(r"^0\.[6-9]"))
        page.locator("#spread .plot").press("ArrowRight")
        expect(page.locator("#spread .plot")).to_contain_text("at token 256")
        press(page, "#course")
        expect(page.locator("#course-readout")).to_contain_text(
            re.compile(r"At token [56],.*expert [78] had about 0.0%")
        )

        for heading in ("Worth it", "Change of ELBI", "Change, points", "Overflow, modelled", "Misses, cold"):
            assert page.locator(f"td[data-label='{heading}']").first.is_visible()
        for table in ("#drift", "#experts"):
            expect(page.locator(table)).to_contain_text(re.compile("yesterday.npz.*the 10 that moved most"))
        assert_nothing_sticks_out(page)
        assert_accessible(page)


@pytest.mark.skipif(IN_FIREFOX, reason="its driver cannot emulate print")
def test_in_print_the_key_has_its_light_colours_and_a_heading_stays_with_its_figure(browser, report):
    with opened(browser, report[0]) as page:
        light = colours(page, "#legend")
        page.emulate_media(color_scheme="dark", media="print")
        assert len(light) > 50 and colours(page, "#legend") == light
        expect(page.locator("#map")).to_have_css("break-inside", "avoid")
        expect(page.locator("#layers h2")).to_have_css("break-after", "avoid")


def test_a_file_without_an_order_or_a_top_k_has_a_heatmap_and_no_timeline(browser, tmp_path):
    (tmp_path / "load.csv").write_text("layer,0,1,2,3\n3,120,80,0,56\n4,0,0,0,0\n5,61,70,65,60\n")
    assert moescope("report", tmp_path / "load.csv", "--html", tmp_path / "r.html").status == 0
    with opened(browser, (tmp_path / "r.html").as_uri() + "#layer=3&expert=0&at=7&show=change") as page:
        expect(page.locator("#readout")).to_contain_text("Layer 3, expert 0: 120 routes")
        expect(page.locator("#health")).to_have_text("Too few tokens to judge")
        expect(page.locator("#timeline")).to_be_hidden()
        expect(page.locator("#spread")).to_be_hidden()
