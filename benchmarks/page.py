"""The live page in headless Chromium, with no GPU: time to the first heatmap, and the cost of each update."""

import shutil
import statistics
import time

from playwright.sync_api import sync_playwright

from benchmarks.deployment import cpu_shares, deployment
from benchmarks.ranks import Load
from tests.support.browser import QUIET

SECONDS = 10
LOADS = 5


def first_heatmap(page, url):
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(url)
    page.wait_for_function("() => document.getElementById('heatmap').style.height")
    return time.perf_counter() - started


def main():
    print("| Layers x experts | First heatmap | Main thread, an update | Agent's CPU, page open |\n|---|---|---|---|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for layers, experts in ((24, 32), (61, 256), (94, 512)):
            with deployment(Load(layers, experts)) as (agent, ranks), ranks.running(), browser.new_page() as page:
                time.sleep(3)
                first = statistics.median(first_heatmap(page, agent.url) for _ in range(LOADS))
                page.click("#heatmap")
                session = page.context.new_cdp_session(page)
                session.send("Performance.enable", {"timeDomain": "threadTicks"})
                [cpu] = cpu_shares([agent], SECONDS)
                spent = {
                    metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]
                }
                update = spent["TaskDuration"] / SECONDS
                print(f"| {layers} x {experts} | {1000 * first:.0f} ms | {1000 * update:.0f} ms | {cpu:.1f}% |")


if __name__ == "__main__":
    main()
