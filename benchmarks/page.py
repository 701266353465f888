"""The live page in headless Chromium, with no GPU: time to the first heatmap, and the cost of each update."""

import shutil
import time

from playwright.sync_api import sync_playwright

from benchmarks.agent import deployment, run
from tests.server.test_page import QUIET

SECONDS = 10


def main():
    print("| Layers x experts | First heatmap | Main thread, an update | Agent's CPU, page open |\n|---|---|---|---|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for layers, experts in ((24, 32), (61, 256), (94, 512)):
            with deployment(layers, experts) as (agent, ranks), browser.new_page() as page:
                run(agent, ranks, 2)
                started = time.perf_counter()
                page.goto(agent.url)
                page.wait_for_function("() => document.getElementById('heatmap').style.height")
                first = time.perf_counter() - started
                page.click("#heatmap")
                session = page.context.new_cdp_session(page)
                session.send("Performance.enable")
                cpu = run(agent, ranks, SECONDS)
                spent = {
                    metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]
                }
                update = spent["TaskDuration"] / SECONDS
                print(f"| {layers} x {experts} | {1000 * first:.0f} ms | {1000 * update:.0f} ms | {cpu:.1f}% |")


if __name__ == "__main__":
    main()
