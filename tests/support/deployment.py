"""Two real agents with four engines between them, scraped by real Prometheus as pods and as plain hosts."""

import contextlib
import os
import re
import time
from dataclasses import replace

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client import CollectorRegistry, Histogram, MetricsHandler

import moescope
from alerts.__main__ import RULES
from moescope.exchange.folder import Folder
from moescope.exchange.writer import RankWriter
from moescope.routing.placement import Placement
from tests.support.agent import eventually, identity, random_steps, running_agent
from tests.support.alertmanager import serving
from tests.support.busy import random_prompts, repeating
from tests.support.nvml import FakeNvml, uuid
from tests.support.prometheus import prometheus
from tests.support.stand_in_vllm import await_verdict, stand_in_vllm

MODEL = "org/tiny-1.5+"
LAYERS = EXPERTS = 12  # Past 10, alphabetical and numeric order differ.
SILENT_EXPERT = 10
DAMAGED_LAYER = 9


def rank(folder, engine, **fields):
    """The writer, and work for `repeating`, of a rank on two GPUs that drops routes and never chooses one expert."""
    own = identity(range(LAYERS), EXPERTS, name=MODEL, engine=engine, gpus=(uuid(0), uuid(1)), **fields)
    writer = RankWriter(folder, own)
    writer.placement = Placement.in_order(LAYERS, EXPERTS, 2)
    steps = random_steps(replace(own.model, experts=EXPERTS - 1), tokens=128)
    steps = replace(steps, counts=np.insert(steps.counts, SILENT_EXPERT, 0, axis=2), dropped=steps.tokens // 4)

    def work():
        writer.add(steps)
        writer.publish()

    return writer, work


def engine_metrics(prefix):
    """A handler for the latency histograms of vLLM or SGLang, and the work that fills them."""
    registry = CollectorRegistry()
    names = ("e2e_request_latency_seconds", "time_to_first_token_seconds")
    histograms = [Histogram(f"{prefix}:{name}", "", ["model_name"], registry=registry) for name in names]
    return MetricsHandler.factory(registry), lambda: [histogram.labels(prefix).observe(0.2) for histogram in histograms]


class Grafana:
    """Fills in a dashboard's variables as Grafana does when it opens, and runs its queries."""

    def __init__(self, query):
        self.query = query
        self.started = int(time.time())

    def get(self, path, **parameters):
        url = f"{self.query.url}/api/v1/{path}"
        answer = httpx.get(url, params=parameters, trust_env=False, verify=False, timeout=60).json()
        assert answer["status"] == "success", (answer, parameters)
        return answer["data"]

    def variables(self, dashboard):
        # On a busy machine a scrape can time out, so "now" is the last second at which none had.
        (whole,) = self.run({"expr": "min(up) == 1"}, {"now": int(time.time()) - 1})
        values = {"__rate_interval": "4m", "__interval": "1s", "now": whole["values"][-1][0]}
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
                found = self.get(f"label/{label}/values", **{"match[]": self.filled(series, values)})
                first = re.sub(r"[.+]", r"\\\\\g<0>", found[0]) if found else ""
                values[variable["name"]] = variable["allValue"] if variable["includeAll"] else first
        return values

    def run(self, target, values):
        expr, now = self.filled(target["expr"], values), values["now"]
        if target.get("instant"):
            return self.get("query", query=expr, time=now)["result"]
        return self.get("query_range", query=expr, start=self.started, end=now, step=1)["result"]

    @staticmethod
    def filled(text, values):
        return re.sub(r"\$([a-z_]+)", lambda found: values[found[1]], text)


def scrape_jobs(agents, engines, in_pods):
    """The jobs of the example configuration, for these addresses."""
    jobs = yaml.safe_load(RULES.with_name("prometheus.yaml").read_text())["scrape_configs"]
    for job in jobs:
        job.pop("scrape_interval", None)
        job["static_configs"] = [
            {"targets": [url.removeprefix("http://")], "labels": {"namespace": "prod", "pod": pod} if in_pods else {}}
            for pod, url in zip("ab", engines if job["job_name"] == "engine" else agents, strict=True)
        ]
    return jobs


@contextlib.contextmanager
def deployment(home):
    """Yields {"pods" or "hosts": Grafana}."""
    first, second = Folder(home / "a"), Folder(home / "b")
    environment = os.environ | FakeNvml(home, gpus=2, nvlink_rate=1e9).env
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        agents = [enter(running_agent(folder, env=environment)) for folder in (first, second)]
        ranks = [rank(first, "whole", home=0), rank(first, "wide", ranks=2), rank(second, "wide", rank=1, ranks=2)]
        work = [each for _, each in ranks]
        checked = enter(stand_in_vllm(first, ranks[0][0]))
        engines = []
        for handler, observe in map(engine_metrics, ("vllm", "sglang")):
            engines.append(enter(serving(handler)))
            work.append(observe)
        enter(repeating(lambda: [each() for each in work], pause=0.25))
        await_verdict(agents[0], "unknown", ask=False, engine="whole")
        checked.damaged_row = DAMAGED_LAYER
        await_verdict(agents[0], "broken", engine="whole")
        servers = {}
        for name in ("pods", "hosts"):
            jobs = scrape_jobs([agent.url for agent in agents], engines, in_pods=name == "pods")
            (home / name).mkdir()
            servers[name] = Grafana(enter(prometheus(home / name, jobs, "1s", rule_files=[f"{RULES}/*.yaml"])))

        from tests.support.models import tiny_model  # Importing torch takes as long as Prometheus' start.

        model = tiny_model(num_hidden_layers=LAYERS, num_local_experts=EXPERTS)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOESCOPE_MODEL", MODEL)
            enter(moescope.attach(model, first.root, cache_size=4))
        prompts = random_prompts(model, 512)
        enter(repeating(lambda: [prompts(), model.generate(max_new_tokens=2)], pause=1))

        def wait_for(expr):
            eventually(lambda: all(server.query(expr) for server in servers.values()), 200)

        wait_for('count_over_time(moe_actions_total{engine="transformers"}[1m]) > 2')
        agents[0].write("POST", "/api/v1/control/actions", {"tau": 1.2}, engine="transformers").raise_for_status()
        wait_for('moe_actions_total{action="tau", outcome="applied"} offset 2s > 0')
        wait_for("engine_layer:moe_device_elbi:rate5m")
        yield servers
