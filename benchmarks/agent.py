"""The agent's CPU and memory beside those of release 0.1.0 in the same run, and the cost of its scrapes.

Each argument is a load to measure instead of the usual two: LAYERS,EXPERTS[,RANKS[,STEPS]], such as 94,128,4.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.deployment import cpu_seconds, cpu_shares, deployment, machine, milliseconds
from benchmarks.ranks import Load, Ranks
from moescope.settings.check import CheckSettings
from tests.support.agent import eventually, parse, process, running_agent

RELEASE = "3cd5a19"
ROOT = Path(__file__).parent.parent
LOADS = Load(61, 256), Load(122, 1280)  # The second has ten times the experts.
WARM_SECONDS = 65  # until the window is full
SECONDS = 60  # By their end the page's history is full too.
PATHS = ("/metrics", "/metrics/experts", "/api/v1/status", "/api/v1/heatmap", "/api/v1/history?layer=3")
SCRAPE = "`/metrics/experts` with gzip, ms"
UNPACKED = "With the client's reading and unpacking, ms"


def installed(source, bytecode):
    """The variables under which Python runs that source tree from bytecode, as it does an installed package."""
    paths = os.pathsep.join(map(str, (source / "agent", source / "rebalance", ROOT)))
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    imports = "import moescope.cli.main, moescope.cli.agent, moescope.server.serving"
    subprocess.run([sys.executable, "-c", imports], env=variables, check=True)
    return variables


@contextlib.contextmanager
def release(load, bytecode):
    """Its agent, with the same steps from its own writers."""
    with machine(load) as (folder, home, own):
        archive = subprocess.check_output(["git", "archive", RELEASE, "agent", "rebalance"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", home], input=archive, check=True)
        variables = installed(Path(home), bytecode) | own
        ranks = [sys.executable, "-m", "benchmarks.ranks", folder.root, *load]
        with running_agent(folder, env=variables) as agent, process(ranks, env=variables):
            yield agent


def check_share(agent):
    """Percent of a core for a round of checks at the usual interval, which is longer than this benchmark."""

    def rounds():
        return agent.value("moe_checks_total", verdict="same")

    before, started, spent = rounds(), time.monotonic(), cpu_seconds(agent)
    agent.write("POST", "/api/v1/check").raise_for_status()
    while agent.get("/api/v1/check").json()["running"]:
        time.sleep(0.5)
    during, seconds = cpu_seconds(agent) - spent, time.monotonic() - started
    time.sleep(seconds)
    otherwise = cpu_seconds(agent) - spent - during
    assert rounds() == before + 1
    return 100 * (during - otherwise) / CheckSettings().interval_seconds


def request_cost(agent, path, encoding, client_clock=lambda: 0):
    """Milliseconds of the agent's CPU, and of the client's if its clock is given."""
    headers = {"Accept-Encoding": encoding}
    return milliseconds(lambda: agent.http.get(path, headers=headers), 25, lambda: cpu_seconds(agent) + client_clock())


def plain_cost(text):
    """Of the same series from a custom collector, which is the faster way to use prometheus-client."""
    families = list(text_string_to_metric_families(text))
    series = [(family, [(*sample.labels.values(), sample.value) for sample in family.samples]) for family in families]

    class Plain:
        def collect(self):
            for family, rows in series:
                own, (name, labels, *_) = (
                    type(family)(family.name, family.documentation, family.type),
                    family.samples[0],
                )
                for *values, value in rows:
                    own.add_sample(name, dict(zip(labels, values, strict=True)), value)
                yield own

    return milliseconds(lambda: generate_latest(Plain()), 5, time.thread_time)


def scrape_growth():
    """The agent's CPU for the gzipped scrape at ten times the series, over that at 61 x 256. Both serve only counts."""
    with contextlib.ExitStack() as stack:
        agents = []
        for load in LOADS:
            folder, _, own = stack.enter_context(machine(load))
            ranks = Ranks(folder, load)
            for rank in range(load.ranks):
                ranks.publish(rank, np.arange(load.steps))
            agents.append(stack.enter_context(running_agent(folder, env=os.environ | own)))

        def cost(agent):
            return milliseconds(lambda: agent.get("/metrics/experts"), 5, lambda: cpu_seconds(agent))

        return statistics.median(cost(agents[1]) / cost(agents[0]) for _ in range(9))


def measure(load, bytecode):
    with deployment(load, installed(ROOT, bytecode)) as (agent, ranks):
        with release(load, bytecode) as old, ranks.running():
            cpu_shares([agent, old], WARM_SECONDS)
            cpu, old_cpu = cpu_shares([agent, old], SECONDS)
            memory, old_memory = (psutil.Process(each.process.pid).memory_info().rss / 2**20 for each in (agent, old))
            checks = check_share(agent) if load.steps else 0.0  # An idle engine is not checked.
            for each in (agent, old) if load.steps else ():
                assert each.value("moe_baseline_ready") == 1 and each.series("moe_drift"), "it is not judging"
            times = {f"`{path}`, ms": request_cost(agent, path, "identity") for path in PATHS}
            times |= {f"`{path}` with gzip, ms": request_cost(agent, path, "gzip") for path in PATHS[:2]}
            times[UNPACKED] = request_cost(agent, "/metrics/experts", "gzip", time.thread_time)
            texts = {path: agent.get(path).text for path in PATHS[:2]}
        plain = plain_cost(texts["/metrics/experts"])
        eventually(lambda: np.array_equal(agent.counts(), ranks.counts))
    return {
        "CPU, % of a core": cpu + checks,
        "Of that, for checks": checks,
        "CPU of 0.1.0": old_cpu,
        "Resident memory, MiB": memory,
        "Memory of 0.1.0": old_memory,
        **{f"Series of `{path}`": len(parse(text)) for path, text in texts.items()},
        **times,
        "Plain `generate_latest`, no HTTP, ms": plain,
        "CPU over 0.1.0's (target 0.5)": (cpu + checks) / old_cpu,
        "Memory over 0.1.0's (target 1)": memory / old_memory,
        "Gzipped experts over `generate_latest` (target 0.05)": times[SCRAPE] / plain,
        "The same with the client": times[UNPACKED] / plain,
    }


def main():
    loads = [Load(*map(int, argument.split(","))) for argument in sys.argv[1:]] or LOADS
    with tempfile.TemporaryDirectory() as bytecode:
        columns = [measure(load, bytecode) for load in loads]
    print(f"| | {' | '.join(map(str, loads))} |\n{'|---' * (len(loads) + 1)}|")
    for name in columns[0]:
        values = (column[name] for column in columns)
        print(f"| {name} | {' | '.join(f'{value:.3g}' if value < 100 else f'{value:,.0f}' for value in values)} |")
    print(f"\nAt ten times the series, that scrape costs the agent {scrape_growth():.1f} times as much (target 10).")


if __name__ == "__main__":
    main()
