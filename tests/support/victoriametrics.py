"""A real VictoriaMetrics, with vmalert."""

import contextlib
import subprocess

import httpx
import yaml

from tests.support.agent import eventually, free_port, process
from tests.support.prometheus import program


@contextlib.contextmanager
def victoriametrics(home, jobs, rules, alertmanager):
    """Yields `query(expression) -> [labels]`, with a function that lists vmalert's rules in `query.rules`."""
    (home / "scrape.yml").write_text(yaml.safe_dump({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    storage, ruler = (f"127.0.0.1:{free_port()}" for _ in range(2))
    store = [
        program("victoria-metrics"), f"-httpListenAddr={storage}", f"-storageDataPath={home / 'data'}",
        f"-promscrape.config={home / 'scrape.yml'}", "-search.latencyOffset=1s", "-search.disableCache",
    ]  # fmt: skip
    evaluate = [
        program("vmalert"), f"-httpListenAddr={ruler}", f"-rule={rules}", f"-datasource.url=http://{storage}",
        f"-remoteWrite.url=http://{storage}", "-remoteWrite.flushInterval=500ms", "-evaluationInterval=1s",
        f"-notifier.url={alertmanager}",
    ]  # fmt: skip

    def query(expression):
        http.get(f"http://{storage}/internal/force_flush")
        answer = http.get(f"http://{storage}/api/v1/query", params={"query": expression}).json()
        assert answer["status"] == "success", answer
        return [series["metric"] for series in answer["data"]["result"]]

    def listed_rules():
        groups = http.get(f"http://{ruler}/api/v1/rules").json()["data"]["groups"]
        return [rule for group in groups for rule in group["rules"]]

    query.rules = listed_rules
    with process(store, stderr=subprocess.DEVNULL), httpx.Client(timeout=60, trust_env=False) as http:
        eventually(lambda: http.get(f"http://{storage}/health").is_success)
        with process(evaluate, stderr=subprocess.DEVNULL):
            yield query
