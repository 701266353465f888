"""A browser in front of the live page or a report: Chromium, or Firefox inside tests/rigs/slow/firefox."""

import contextlib
import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.prometheus import program
from tests.support.rigs import RIGS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
IN_FIREFOX = os.environ.get("TEST_BROWSER") == "firefox"
DESKTOP, PHONE = {"width": 1360, "height": 900}, {"width": 320, "height": 640}
HEATMAP_LEFT, HEATMAP_MARGIN, HEATMAP_AXIS = 34, 2, 20  # around the cells, in pixels

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def launched():
    with sync_playwright() as playwright:
        if IN_FIREFOX:
            browser = playwright.firefox.launch(channel="moz-firefox", executable_path=program("firefox-esr"))
        else:
            browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        with browser:
            yield browser


@contextlib.contextmanager
def opened(browser, url=None, size=DESKTOP):
    """A page that must raise no error, and ask for nothing but its agent's API."""
    with browser.new_context(viewport=size, has_touch=size is PHONE) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        if url:
            page.goto(url)
        yield page
    assert not errors
    assert all(
        asked.startswith(("http://127.0.0.1:", "data:", (url or "data:").partition("#")[0])) for asked in requests
    )


def press(page, selector, **where):
    """A tap on a phone, and else a click. Firefox's driver makes no click of a tap."""
    target = page.locator(selector)
    (target.tap if page.viewport_size == PHONE and not IN_FIREFOX else target.click)(**where)


def press_cell(page, row, expert, layers, experts):
    box = page.locator("#heatmap").bounding_box()
    x = HEATMAP_LEFT + (expert + 0.5) / experts * (box["width"] - HEATMAP_LEFT - HEATMAP_MARGIN)
    y = HEATMAP_MARGIN + (row + 0.5) / layers * (box["height"] - HEATMAP_MARGIN - HEATMAP_AXIS)
    press(page, "#heatmap", position={"x": x, "y": y})


def colours(page, selector, rows=(0, 1)):
    """The opaque colours, as (red, green, blue), in that part of a canvas's height."""
    script = """(canvas, [from, to]) => {
        const top = Math.floor(from * canvas.height), height = Math.ceil((to - from) * canvas.height);
        const image = canvas.getContext("2d").getImageData(0, top, canvas.width, height);
        return [...new Set(new Uint32Array(image.data.buffer))];
    }"""
    pixels = page.locator(selector).evaluate(script, list(rows))
    return {(pixel & 255, pixel >> 8 & 255, pixel >> 16 & 255) for pixel in pixels if pixel >> 24 == 255}


def assert_nothing_sticks_out(page):
    """Of the page's width, or of a box that would have to be scrolled sideways."""
    script = """() => [document.documentElement, ...document.querySelectorAll(".card, .scroll")]
        .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.id || box.textContent.slice(0, 40))"""
    assert page.evaluate(script) == []


def assert_accessible(page):
    """axe-core finds nothing serious or critical, in light and in dark. Firefox's driver has only light."""
    source = RIGS / "axe" / "node_modules" / "axe-core" / "axe.min.js"
    if not source.exists():
        pytest.skip(f"missing: the axe rig; build it with tests/rigs/axe {RIGS / 'axe'}")
    page.evaluate(f"() => {{ {source.read_text()} }}")
    script = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
        .filter(({ impact }) => ["serious", "critical"].includes(impact))
        .map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`)"""
    for scheme in ("light",) if IN_FIREFOX else ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(script) == [], scheme
