import os
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from moescope.exchange.reports import Checkable, Recomputed
from moescope.exchange.writer import RankWriter
from tests.support.agent import identity, random_steps, running_agent
from tests.support.prometheus import program
from tests.support.stand_in_vllm import PATIENT, await_verdict, stand_in_vllm

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def test_the_demo_shows_its_replay_and_injects_and_heals_a_collapse(page, folder):
    with running_agent(folder, command="demo", stdout=subprocess.DEVNULL) as agent:
        page.goto(f"{agent.url}/#token={agent.token}")
        expect(page.locator("#health")).to_have_text("Healthy")
        expect(page.locator("#replay")).to_be_visible()
        expect(page.locator("#facts")).to_contain_text("24 layers × 32 experts")  # noqa: RUF001
        expect(page.locator("#router_entropy output")).to_contain_text("3.")
        assert page.locator("#gpus table").count() == len(agent.get("/api/v1/status").json()["gpus"][:1])
        assert "token" not in page.url
        colours = "c => new Set(new Uint32Array(c.getContext('2d').getImageData(40, 0, 400, 400).data.buffer)).size"
        assert page.locator("#heatmap").evaluate(colours) > 50

        page.click("#inject")
        expect(page.locator("#health")).to_have_text("critical: router collapse")
        expect(page.locator("#notices")).to_contain_text("Injected fault")
        assert agent.get("/api/v1/gateway").status_code == 503
        page.click("#inject")
        expect(page.locator("#health")).to_have_text("Healthy")
    expect(page.locator("#health")).to_have_text("The agent does not answer")


def test_a_large_model_can_be_hovered_and_clicked_and_its_name_stays_text(page, folder):
    name = "<img src=x onerror=alert(1)>"
    with running_agent(
        folder, env=os.environ | {"MOESCOPE_STALE_SECONDS": "600", "MOESCOPE_WINDOW_SECONDS": "600"}
    ) as agent:
        page.goto(agent.url)
        expect(page.locator("#waiting")).to_contain_text(str(folder.root))
        who = identity(range(3, 64), 256, 8, name)
        writer, steps = RankWriter(folder, who), random_steps(who.model, 8, 512)
        writer.add(steps)
        writer.publish()
        expect(page.locator("#model")).to_have_text(name)
        expect(page.locator("#inject")).to_be_hidden()
        page.hover("#heatmap", position={"x": 39, "y": 13})
        expect(page.locator("#tip")).to_contain_text(f"Layer 4, expert 0\n{steps.counts[:, 1, 0].sum()} routes")
        page.click("#heatmap", position={"x": 39, "y": 13})
        expect(page.locator("#timeline")).to_be_visible()
        page.keyboard.press("ArrowDown")
        expect(page.locator("#detail-title")).to_contain_text("Layer 5")


def test_the_page_says_which_layers_are_recomputed_and_which_parts_are_off(page, folder):
    with running_agent(folder, env=os.environ | {"MOESCOPE_STALE_SECONDS": "600"}) as agent:
        writer = RankWriter(folder, identity())
        writer.reports.recomputed, writer.reports.unavailable = Recomputed((1,)), {"phase": "it has no <Batch>"}
        writer.publish()
        page.goto(agent.url)
        expect(page.locator("#notices")).to_contain_text("routes by itself in layer 1, so the routes are recomputed")
        expect(page.locator("#notices")).to_contain_text("without phase: it has no <Batch>")


def test_the_page_shows_each_replicas_check_without_any_traffic(page, folder):
    first, second = (RankWriter(folder, identity(range(8), rank=rank, ranks=2)) for rank in (0, 1))
    first.reports.recomputed = Recomputed((1,))  # Its notice must not come before the critical one.
    with (
        stand_in_vllm(folder, first),
        stand_in_vllm(folder, second, replica=1) as engine,
        running_agent(folder, env=PATIENT) as agent,
    ):
        page.goto(agent.url)
        expect(page.locator("#check .pill")).to_have_text(["unknown", "same"])
        expect(page.locator("#health")).to_have_text("Idle")
        await_verdict(agent, "same")
        expect(page.locator("#check .pill")).to_have_text(["same", "same"])
        expect(page.locator("#check-age")).to_contain_text(" ago")

        engine.damaged_row = 3
        await_verdict(agent, "broken")
        expect(page.locator("#health")).to_have_text("critical: model broken")
        expect(page.locator("#notices .card").first).to_contain_text("It starts in layer 3")
        expect(page.locator("#check tbody tr").last.locator("td")).to_contain_text(["1", "broken", "5.000", "2.000"])


def test_the_page_says_in_plain_text_why_checks_do_not_run(page, folder):
    with running_agent(folder, env=PATIENT) as agent:
        writer = RankWriter(folder, identity())
        writer.reports.checkable = Checkable(None, "bfloat16", refusal="it has <b>no</b> use")
        writer.publish()
        page.goto(agent.url)
        expect(page.locator("#check-result")).to_have_text("not running it has <b>no</b> use")
