"""The live page in a browser, in front of real agents."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import pytest
from playwright.sync_api import expect

from moescope.api.state import STATES
from moescope.exchange.folder import Folder
from moescope.exchange.reports import Checkable, Recomputed
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, identity, random_steps, running_agent
from tests.support.browser import (
    DESKTOP,
    PHONE,
    assert_accessible,
    assert_nothing_sticks_out,
    colours,
    launched,
    opened,
    press,
    press_cell,
)
from tests.support.commands import DEMO, moescope
from tests.support.fleet import TOKEN, fleet_of
from tests.support.nvml import FakeNvml, uuid
from tests.support.rigs import ROOT, in_rig
from tests.support.stand_in_vllm import PATIENT, await_verdict, stand_in_vllm

LASTING = PATIENT | {"MOESCOPE_WINDOW_SECONDS": "600"}


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


def published(folder, who, steps):
    writer = RankWriter(folder, who)
    writer.add(steps)
    writer.publish()
    return writer


def with_a_collapse(steps, row, top_k):
    counts = steps.counts.copy()
    counts[:, row] = 0
    counts[:, row, :top_k] = steps.tokens[:, row, None]
    return replace(steps, counts=counts)


def test_the_demo_shows_each_fault_and_looks_back_at_it_after_it_has_healed(browser, folder):
    with opened(browser) as page:
        with running_agent(folder, command="demo", stdout=subprocess.DEVNULL) as agent:
            page.goto(f"{agent.url}/#token={agent.token}")
            expect(page.locator("#health")).to_have_text("Healthy")
            expect(page.locator("#check-result")).to_contain_text("same Loss 1.853 nats a token, reference 1.853.")
            expect(page.locator("#replay")).to_be_visible()
            expect(page.locator("#router_entropy strong")).to_contain_text("3.")
            expect(page.locator("#spread")).to_contain_text("1 is even, and 0 is every token on the same experts")
            assert "token" not in page.url
            assert len(colours(page, "#heatmap")) > 50

            page.click("text=Break one expert")
            expect(page.locator("#health")).to_have_text("Warning: model suspect")
            page.click("#check >> text=layer 8, expert 5")
            expect(page.locator("#readout")).to_contain_text("Layer 8, expert 5")
            page.locator("#check-errors").press("ArrowLeft")
            expect(page.locator("#check-errors")).to_contain_text(re.compile(r"Layer 23: an error of [1-9]|0\.[1-9]"))
            expect(page.locator("#findings code")).to_have_text("moescope baseline reset")
            assert "`" not in page.inner_text("main")

            page.click("text=Inject a collapse")
            expect(page).to_have_title("Critical: router collapse · moescope")
            expect(page.locator("#notes")).to_contain_text("collapsed the router of layers 12-14")
            assert agent.get("/api/v1/gateway").status_code == 503
            page.click("#findings .critical >> text=Show layer 12")
            # The verdict and the panel agree, though the window still holds healthy tokens.
            expect(page.locator("#spread strong")).to_have_text(re.compile(r"^0\.0"))
            expect(page.locator("#window")).to_contain_text("as the verdicts see them")
            assert_accessible(page)

            # So long that the middle of the episode is a second with no healthy token.
            expect(page.locator("#findings .critical small")).to_have_text(re.compile(r"for ([5-9]|\d\d+) s"))
            page.click("text=Heal the collapse")
            expect(page.locator("#health")).to_have_text("Healthy")
            expect(page.locator("#findings")).to_contain_text(re.compile("The last episode was (router|model) "))
            expect(page.locator("#spread strong")).to_have_text(re.compile(r"^0\.[6-9]"))
            page.click("#happenings li:has-text('router collapse') a")
            expect(page.locator("#window")).to_contain_text("Looking back")
            expect(page.locator("#spread strong")).to_have_text("0.000")
            expect(page.locator("#lanes")).to_contain_text("Model suspect")
            page.click("#window a")
            expect(page.locator("#window")).not_to_contain_text("Looking back")
            page.locator("#moment").press("ArrowLeft")
            expect(page).to_have_url(re.compile("at=[0-9]+"))
            page.click("text=1 hour")
            expect(page.locator("#spans [aria-current=true]")).to_have_text("1 hour")

        expect(page.locator("#health")).to_have_text("The agent does not answer")
        expect(page.locator("#alerts")).to_contain_text("It then said: Healthy")
        assert not re.search(r"\bnow\b|Healthy", page.inner_text("#findings") + page.inner_text("#ticks"))
        page.click("text=Inject a collapse")
        expect(page.locator("#action-problem")).to_have_text("Nothing was changed: the agent does not answer.")


def test_the_demos_buttons_need_a_token_take_a_link_and_say_what_went_wrong(browser, folder):
    with (
        running_agent(folder, command="demo", stdout=subprocess.DEVNULL) as agent,
        opened(browser, agent.url, PHONE) as page,
    ):
        inject, problem = page.locator("[data-fault=collapse]"), page.locator("#action-problem")

        def paste(text):
            page.fill("#token", text)
            page.press("#token", "Enter")

        expect(inject).to_be_disabled()
        paste("wrong")
        press(page, "[data-fault=collapse]")
        expect(problem).to_contain_text("refused the token")
        expect(inject).to_be_disabled()

        paste(f"{agent.url}/#token={agent.token}")
        page.route("**/api/v1/demo", lambda route: route.fulfill(status=502, body="Bad gateway"), times=1)
        press(page, "[data-fault=collapse]")
        expect(problem).to_have_text("Nothing was changed: the answer was status 502.")
        press(page, "[data-fault=collapse]")
        expect(inject).to_have_text("Heal the collapse")
        expect(problem).to_be_empty()
        expect(page.locator("#check-errors")).to_be_visible()
        assert_nothing_sticks_out(page)


class TestTwoModels:
    """A large one with a hot expert and a name like markup, and then a collapsed one."""

    NAME = "<img src=x onerror=alert(1)>" + "x" * 60

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        home = tmp_path_factory.mktemp("two")
        folder, nvml = Folder(home / "exchange"), FakeNvml(home, gpus=2, utilisation=37, temperature=61)
        large, small = identity(range(3, 64), 256, 8, cls.NAME, gpus=(uuid(0), uuid(1))), identity(range(4), 16)
        steps = random_steps(large.model, 8, 512)
        steps.counts[:, 1, 200] = 400
        with running_agent(folder, env=LASTING | nvml.env) as agent:
            writers = [published(folder, small, with_a_collapse(random_steps(small.model, 8, 512), 2, 2))]
            writers.append(published(folder, large, steps))
            yield agent, steps.counts.sum(axis=0)

    @pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
    def test_the_worst_leads_and_any_cell_can_be_read_and_linked_to(self, browser, served, size):
        agent, counts = served
        with opened(browser, agent.url, size) as page:
            expect(page.locator("#engines tbody tr")).to_contain_text(["critical", self.NAME])
            expect(page).to_have_title("Critical: router collapse (test) · moescope")
            expect(page.locator("#model")).to_have_text("test")

            press(page, "#engines a")
            expect(page.locator("#model")).to_have_text(self.NAME)
            expect(page.locator("#health")).to_have_text("Critical: router collapse (test)")
            expect(page.locator("#ranked li").first).to_contain_text(
                re.compile(r"Layer 4, expert 200.*, 2\d\.\d. even")
            )
            # It has a colour of its own, even where the heatmap has fewer pixels than experts.
            assert any(red > 180 and green < 100 for red, green, _ in colours(page, "#heatmap", (0, 0.05)))
            press_cell(page, 1, 128, 61, 256)
            expect(page.locator("#readout")).to_contain_text(re.compile(r"Layer 4, expert 12[6-9]: \d+ routes"))
            expect(page.locator("#readout")).to_be_in_viewport()
            page.locator("#expert").select_text()
            page.keyboard.type("199")
            page.mouse.move(0, 0)
            page.locator("#heatmap").press("ArrowRight")
            expect(page.locator("#readout")).to_contain_text(f"Layer 4, expert 200: {counts[1, 200]:,} routes")
            page.keyboard.press("ArrowDown")

            page.reload()
            expect(page.locator("#readout")).to_contain_text(f"Layer 5, expert 200: {counts[2, 200]:,} routes")
            expect(page.locator("#model")).to_have_text(self.NAME)
            expect(page.locator("#expert-title")).to_have_text("Expert 200 over time")
            expect(page.locator("#expert-share canvas")).to_be_visible()
            expect(page.locator("#gpus tbody tr").first).to_contain_text(re.compile("37.0%.*61 °C"))
            assert page.locator("img").count() == 1  # the icon
            assert page.locator("#map h2").bounding_box()["height"] < 100
            assert_nothing_sticks_out(page)
            assert_accessible(page)

    @pytest.mark.parametrize("part", ["history", "heatmap"])
    def test_a_part_that_fails_leaves_the_status_standing(self, browser, served, part):
        with opened(browser) as page:
            page.route(f"**/api/v1/{part}?*", lambda route: route.fulfill(status=500, body=""))
            page.goto(served[0].url)
            expect(page.locator("#findings")).to_contain_text(f"The {part} could not be loaded")
            expect(page.locator("#health")).to_contain_text("Critical: router collapse")
            expect(page.locator("#heatmap")).to_be_visible(visible=part != "heatmap")

    def test_an_agent_that_answers_but_reads_nothing_is_called_stalled(self, browser, served):
        stalled = served[0].get("/api/v1/status").json() | {"age_seconds": 45}
        with opened(browser) as page:
            page.route("**/api/v1/status?*", lambda route: route.fulfill(body=json.dumps(stalled)))
            page.goto(served[0].url)
            expect(page.locator("#health")).to_have_text("The agent is stalled")
            expect(page.locator("#alerts")).to_contain_text("has read nothing from the engines")


def test_a_dead_engine_or_gpu_keeps_the_header_from_saying_healthy(browser, folder, tmp_path):
    nvml, first, second = FakeNvml(tmp_path, gpus=1), identity(name="a", gpus=(uuid(0),)), identity(name="b")
    with running_agent(folder, env=LASTING | nvml.env) as agent, opened(browser, agent.url) as page:
        commands = page.locator("#waiting code")
        expect(commands).to_contain_text([f"MOESCOPE_DIR={folder.root}", *[f"--dir {folder.root}"] * 2])
        writers = [published(folder, who, random_steps(who.model, 16, 512)) for who in (first, second)]
        for seed in range(1, 4):
            for writer in writers:
                writer.add(random_steps(first.model, 16, 512, seed))
                writer.publish()
        expect(page.locator("#engines .pill")).to_have_text(["healthy", "healthy"])
        expect(page.locator("#health")).to_have_text("Healthy")
        page.click("text=Change from the baseline")
        expect(page.locator("#ranked-title")).to_have_text("Experts that moved most")

        writers[1].close()
        expect(page).to_have_title("1 gone, 1 healthy · moescope")
        page.click("#engines a")
        expect(page.locator("#findings")).to_contain_text("The engine has ended.")
        writers[1] = published(folder, second, random_steps(second.model))
        expect(page.locator("#happenings")).to_contain_text("The engine restarted.")

        nvml.set(lost=1)
        expect(page).to_have_title("GPU 0 is down · moescope")
        expect(page.locator("#gpus .pill")).to_have_text("down")


def test_a_finished_replay_stays_on_show_after_its_window(browser, folder):
    with running_agent(folder, env=os.environ | {"MOESCOPE_WINDOW_SECONDS": "1"}) as agent:
        assert moescope("replay", DEMO, "--dir", folder.root).status == 0
        with opened(browser, agent.url) as page:
            expect(page.locator("#window")).to_have_text("3,972 tokens over the whole replay.")
            eventually(lambda: agent.get("/api/v1/load", over="window").status_code == 400)
            page.reload()
            expect(page.locator("#findings")).to_contain_text("The replay has ended.")
            expect(page.locator("#elbi strong")).to_have_text("0.41")
            assert len(colours(page, "#heatmap")) > 50


def test_peers_are_listed_worst_first_once_the_token_is_given(browser, tmp_path):
    with fleet_of(tmp_path, 3) as fleet:
        here, other = fleet.agent(0), fleet.agent(1)
        who = identity(range(4), 16)
        writer = published(other.folder, who, with_a_collapse(random_steps(who.model, 8, 512), 2, 2))
        eventually(lambda: writer.publish() or other.get("/api/v1/status").json()["status"] == "critical")
        with opened(browser, here.url, PHONE) as page:
            expect(page.locator("#overview-note")).to_contain_text("once the agent's token is given")
            writer.publish()
            page.fill("#token", TOKEN)
            page.press("#token", "Enter")
            expect(page.locator("#peers")).to_have_text("Peers: 1 critical, 1 unreachable")
            expect(page.locator("#engines tbody tr")).to_contain_text(["router collapse", fleet.addresses[2]])
            assert_nothing_sticks_out(page)
            press(page, "#engines a")
            expect(page.locator("#model")).to_have_text("test")


def test_the_page_shows_each_replicas_check_and_what_the_hook_lacks(browser, folder):
    first, second = (RankWriter(folder, identity(range(8), rank=rank, ranks=2)) for rank in (0, 1))
    first.reports.recomputed, first.reports.unavailable = Recomputed((1,)), {"phase": "it has no <Batch>"}
    with (
        stand_in_vllm(folder, first),
        stand_in_vllm(folder, second, replica=1) as engine,
        running_agent(folder, env=PATIENT) as agent,
        opened(browser, agent.url) as page,
    ):
        expect(page.locator("#check td .pill")).to_have_text(["unknown", "same"])
        expect(page.locator("#health")).to_have_text("Idle")
        expect(page.locator("#notes")).to_contain_text("routes by itself in layer 1, so the routes are recomputed")
        expect(page.locator("#notes")).to_contain_text("without phase: it has no <Batch>")

        engine.damaged_row = 3
        await_verdict(agent, "broken")
        expect(page.locator("#health")).to_have_text("Critical: model broken")
        expect(page.locator("#findings .card").first).to_contain_text("It starts in layer 3")
        expect(page.locator("#check-result")).to_contain_text(
            "Loss 5.000 nats a token, reference 2.000. It blames layer 3."
        )

        first.reports.checkable = Checkable(None, "bfloat16", refusal="it has <b>no</b> use")
        first.publish()
        expect(page.locator("#check-result")).to_contain_text("not running it has <b>no</b> use")


def test_the_page_knows_every_state_in_the_agents_order():
    source = (files("moescope.server") / "page" / "live" / "status.js").read_text()
    tones = dict(re.findall(r'(\w+): "(\w*)"', source.partition("const TONES = {")[2].partition("}")[0]))
    assert [state for state in tones if state != "unreachable"] == list(STATES)
    assert all(tones[state] == meaning.severity for state, meaning in STATES.items() if meaning.severity)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_live_page_and_the_report_work_in_firefox():
    tests = "tests/server/test_page.py", "tests/report/test_page.py"
    subprocess.run(
        in_rig("firefox", sys.executable, "-m", "pytest", "--require-programs", *tests), cwd=ROOT, check=True
    )
