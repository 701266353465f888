"""The live page in front of a real `vllm serve`, through a restart on damaged weights."""

import pytest
from playwright.sync_api import expect

from tests.support.agent import running_agent
from tests.support.browser import launched, opened
from tests.support.checks import save, trained_model, with_experts_permuted
from tests.support.vllm import EAGER, prompts, serving

pytestmark = [pytest.mark.rig, pytest.mark.slow, pytest.mark.timeout(1800)]


def test_the_page_follows_a_real_server_through_a_bad_rollout(folder, tmp_path):
    save(trained_model(), tmp_path / "good")
    save(with_experts_permuted(trained_model()), tmp_path / "bad")

    def served(name):
        return serving(tmp_path, tmp_path / name, *EAGER, folder=folder, tokenizer=True)

    with launched() as browser, running_agent(folder) as agent, opened(browser, agent.url) as page:
        with served("good") as server:
            expect(page.locator("#check-result")).to_contain_text("nats a token")
            server.complete_all(prompts([5, 17, 70]))
            expect(page.locator("#engine")).to_contain_text("Steps, decode")
            page.locator("#heatmap").press("ArrowDown")
            expect(page.locator("#window")).to_contain_text("tokens in the 60 s")
            expect(page.locator("#readout")).to_contain_text("Layer 0, expert 0")
        expect(page.locator("#health")).to_have_text("Gone")
        with served("bad"):
            expect(page.locator("#health")).to_have_text("Critical: model broken")
            expect(page.locator("#check-errors")).to_be_visible()
            for happening in ("model broken", "The checkpoint changed", "The engine restarted.", "gone"):
                expect(page.locator("#happenings")).to_contain_text(happening)
