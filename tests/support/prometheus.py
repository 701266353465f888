"""A real Prometheus."""

import contextlib
import shutil
import subprocess

import httpx
import pytest
import yaml

from tests.support.agent import eventually, free_port, process


def program(name):
    return shutil.which(name) or pytest.skip(f"missing: {name}")


def scrape_job(name, url, path="/metrics", **labels):
    return {
        "job_name": name,
        "metrics_path": path,
        "static_configs": [{"targets": [url.removeprefix("http://")], "labels": labels}],
    }


@contextlib.contextmanager
def prometheus(home, jobs, interval="500ms", **config):
    """Yields `query(expression) -> [(labels, value)]`, with the server's address in `query.url`."""
    address = f"127.0.0.1:{free_port()}"
    settings = {"global": {"scrape_interval": interval, "evaluation_interval": interval}, "scrape_configs": jobs}
    (home / "prometheus.yml").write_text(yaml.safe_dump(settings | config))
    command = [
        program("prometheus"), f"--config.file={home / 'prometheus.yml'}", f"--storage.tsdb.path={home / 'tsdb'}",
        f"--web.listen-address={address}", f"--web.external-url=http://{address}", "--rules.alert.resend-delay=1s",
    ]  # fmt: skip

    def query(expression):
        answer = http.get("/api/v1/query", params={"query": expression}).json()
        assert answer["status"] == "success", answer
        return [(series["metric"], float(series["value"][1])) for series in answer["data"]["result"]]

    query.url = f"http://{address}"
    with (
        process(command, stderr=subprocess.DEVNULL),
        httpx.Client(base_url=query.url, timeout=60, trust_env=False) as http,
    ):
        eventually(lambda: http.get("/-/ready").is_success)
        yield query
