"""Where requests and credentials go, as servers on this machine see it."""

import contextlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from moescope.cli.client import Client
from moescope.cli.rebalance.prometheus import prometheus_load
from moescope.errors import MoescopeError
from moescope.exchange.presence import Presence
from tests.support.commands import moescope, refusal

BASELINE = {"state": "ready", "tokens": 1, "file": None, "notes": []}
LOAD = {"data": {"result": [{"metric": {"layer": "0", "expert": "0"}, "value": [0, "7"]}]}}
QUERIES = 2  # for one load from Prometheus


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@contextlib.contextmanager
def server(answer=None, status=200, **headers):
    """Its URL, and the headers of each request that it gets."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_DELETE = do_GET

        def log_message(self, *_):
            """Tests read what the command prints."""

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}", seen
        finally:
            http.shutdown()


def test_prometheus_is_reached_through_the_proxy_and_the_agent_never_is(monkeypatch):
    with server(LOAD) as (proxy, proxied), server(BASELINE | LOAD) as (url, direct):
        monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:secret@"))
        assert moescope("baseline", "--url", url).status == 0
        assert (len(proxied), len(direct)) == (0, 1)
        assert prometheus_load(url, "1h", {})[1].tolist() == [[[7]]]
        assert [headers["Proxy-Authorization"] for headers in proxied] == ["Basic bWU6c2VjcmV0"] * QUERIES
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        prometheus_load(url, "1h", {})
        assert (len(proxied), len(direct)) == (QUERIES, 1 + QUERIES)


def test_credentials_do_not_follow_a_redirect(monkeypatch):
    monkeypatch.setenv("MOESCOPE_TOKEN", "secret")
    with server(LOAD) as (target, followed), server(None, 307, Location=target) as (url, first):
        assert prometheus_load(url.replace("//", "//me:secret@"), "1h", {})[0] == (0,)
        refusal("baseline", "reset", "--url", url)
    assert [headers["Authorization"] for headers in first] == ["Basic bWU6c2VjcmV0"] * QUERIES + ["Bearer secret"]
    assert [headers["Authorization"] for headers in followed] == [None] * QUERIES


def test_credentials_stay_out_of_messages(monkeypatch):
    with server() as (url, _):
        for login in ("me:secret@", "me:secret/more@"):
            assert "secret" not in refusal("baseline", "--url", url.replace("//", f"//{login}"))
        monkeypatch.setenv("MOESCOPE_TOKEN", "secret\nmore")
        monkeypatch.setenv("MOESCOPE_PROMETHEUS_TOKEN", "secret\nmore")
        assert "secret" not in refusal("baseline", "reset", "--url", url)
        with pytest.raises(MoescopeError, match=r"^the token or key holds a line break"):
            prometheus_load(url, "1h", {})


def test_an_answer_that_does_not_fit_gets_one_line():
    with server(BASELINE | {"tokens": "many"}) as (url, _):
        assert "`$.tokens`" in refusal("baseline", "--url", url)
        assert "missing required field" in refusal("status", "--url", url)


def test_the_token_is_not_sent_to_an_address_that_a_stranger_wrote(folder, monkeypatch):
    monkeypatch.setenv("MOESCOPE_TOKEN", "secret")
    with server(None, 401) as (url, seen):
        folder.agent.mkdir(parents=True)
        (folder.agent / "address").write_text(url)
        if os.geteuid() == 0:
            os.chown(folder.agent, 4321, -1)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: 4321)
        assert "was not sent" in refusal("baseline", "reset", "--dir", folder.root)
        refusal("baseline", "reset", "--dir", folder.root, "--url", url)
        monkeypatch.setenv("MOESCOPE_AGENT_UID", str(folder.agent.stat().st_uid))
        refusal("baseline", "reset", "--dir", folder.root)
    assert [headers["Authorization"] for headers in seen] == [None, "Bearer secret", "Bearer secret"]


def test_a_folder_and_an_address_of_two_agents_are_refused(folder):
    presence = Presence(folder)
    presence.maintain("http://127.0.0.1:1", "secret")
    assert Client.find(folder.root, "127.0.0.1:1").token == "secret"
    with pytest.raises(MoescopeError, match="give one of them"):
        Client.find(folder.root, "127.0.0.1:2")
    presence.close()
