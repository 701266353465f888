"""Clients that say nothing, or nothing useful, against a real agent and a real webhook with few files to spare."""

import contextlib
import json
import resource
import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.agent import eventually, free_port, process, running_agent

FILES = 128
HALF_SENT = (
    b"POST /api/v1/control/actions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: 9\r\n\r\n{"
)
REVIEW = {"request": {"uid": "1", "object": None}}


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))


def crowd(stack, port, text, tls=None):
    """More connections than the server has files. Each sends `text` and stays open."""
    for _ in range(2 * FILES):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
        if tls:
            connection = stack.enter_context(tls.wrap_socket(connection, server_hostname="127.0.0.1"))
        connection.sendall(text)


def new_certificate(home):
    """Writes one, and returns a client's context that trusts only that one."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt"
    names = ("-subj", "/CN=webhook", "-addext", "subjectAltName=IP:127.0.0.1")
    subprocess.run([*command.split(), *names], cwd=home, check=True, capture_output=True)
    return ssl.create_default_context(cafile=home / "tls.crt")


@pytest.fixture
def webhook(tmp_path):
    port, trust = free_port(), new_certificate(tmp_path)
    arguments = ("--port", port, "--certificates", tmp_path, "--options", json.dumps({"image": "moescope:test"}))
    command, url = [sys.executable, "-m", "moescope.kube.webhook", *arguments], f"https://127.0.0.1:{port}"
    with (tmp_path / "log").open("w") as log, process(command, stderr=log, preexec_fn=few_files) as child:
        eventually(lambda: httpx.get(f"{url}/healthz", verify=trust, trust_env=False).is_success)
        yield child, url, trust


def post(url, trust, **content):
    return httpx.post(f"{url}/inject", verify=trust, trust_env=False, timeout=30, **content)


def test_useless_connections_neither_block_the_agent_nor_fill_its_log(folder, tmp_path):
    with (
        contextlib.ExitStack() as stack,
        (tmp_path / "log").open("w") as log,
        running_agent(folder, stderr=log, preexec_fn=few_files) as agent,
    ):
        for text in (b"", b"\x00garbage\r\n\r\n", HALF_SENT % agent.token.encode()):
            crowd(stack, httpx.URL(agent.url).port, text)
            assert httpx.get(f"{agent.url}/healthz", trust_env=False, timeout=30).text == "ok\n"
            assert psutil.Process(agent.process.pid).num_fds() < FILES / 2
    assert len((tmp_path / "log").read_text().splitlines()) < 5


def test_useless_connections_neither_block_the_webhook_nor_fill_its_log(webhook, tmp_path):
    child, url, trust = webhook
    with contextlib.ExitStack() as stack:
        for text, tls in ((b"", None), (b"\x16\x03\x01", None), (b"garbage\r\n\r\n", None), (HALF_SENT % b"x", trust)):
            crowd(stack, httpx.URL(url).port, text, tls)
            assert post(url, trust, json=REVIEW).json()["response"]["allowed"]
            assert psutil.Process(child.pid).num_fds() < FILES / 2
            if not tls:
                stack.close()
        child.terminate()
        assert child.wait(20) == 0
    assert len((tmp_path / "log").read_text().splitlines()) < 10


def test_the_webhook_takes_a_renewed_certificate_and_bounds_the_body(webhook, tmp_path):
    _, url, old = webhook
    new = new_certificate(tmp_path)
    assert post(url, new, json=REVIEW).json()["response"]["uid"] == "1"
    with pytest.raises(httpx.ConnectError):
        post(url, old, json=REVIEW)
    assert post(url, new, content=b"[" * 100_000).status_code == 400
    with new.wrap_socket(
        socket.create_connection(("127.0.0.1", httpx.URL(url).port)), server_hostname="127.0.0.1"
    ) as tls:
        tls.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (5 << 20))
        assert tls.recv(12) == b"HTTP/1.1 413"
