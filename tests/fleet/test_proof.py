"""Agents prove the token to each other, and a wrong address learns nothing and is not believed."""

import contextlib
import threading

import httpx
import pytest
from fastapi import FastAPI

from moescope.errors import MoescopeError
from moescope.fleet.addresses import resolve
from moescope.fleet.peer import Peer, ask_each
from moescope.server.guard import Guard
from moescope.server.listening import Listener, answering
from moescope.settings.sources import load_settings
from tests.support.strangers import passed_on, stranger

TOKEN = "the-shared-token"


@contextlib.contextmanager
def guarded(token=TOKEN):
    """Yields the URL of an application behind the guard, and the bodies that were written to it."""
    app, written = FastAPI(), []
    app.get("/api/v1/notes")(lambda: written)

    @app.post("/api/v1/notes")
    def write(note: dict):
        written.append(note)

    with Listener("127.0.0.1", 0) as listener, answering(Guard(app, lambda: [token]), listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", written


def test_a_peer_with_the_token_reads_and_writes():
    with guarded() as (url, _):
        peer = Peer(url, TOKEN)
        for number in range(2):
            peer.call("POST", "notes", object, {"number": number}, model="org/a b+é")
        assert peer.call("GET", "notes", list) == [{"number": 0}, {"number": 1}]
        with pytest.raises(MoescopeError, match="Not Found"):
            peer.call("GET", "nothing", list)


def test_another_token_is_neither_obeyed_nor_believed():
    with guarded("another-token") as (url, written):
        for method, body in (("GET", None), ("POST", {})):
            with pytest.raises(MoescopeError, match="did not prove the token"):
                Peer(url, TOKEN).call(method, "notes", object, body)
        assert written == []


def test_a_wrong_address_learns_nothing_that_an_agent_would_obey():
    with guarded() as (url, written), stranger() as (wrong, requests):
        with pytest.raises(MoescopeError, match="did not prove the token"):
            Peer(wrong, TOKEN).call("POST", "notes", object, {"number": 1})
        (request,) = requests
        assert TOKEN not in str(request)
        assert (passed_on(url, request).status_code, written) == (401, [])


def test_a_write_works_once_in_one_agent_and_only_as_it_was_sent():
    with guarded() as (url, written), guarded() as (other, elsewhere):
        with stranger(lambda request: passed_on(url, request)) as (proxy, requests):
            Peer(proxy, TOKEN).call("POST", "notes", object, {"number": 1})
        assert {passed_on(each, requests[-1]).status_code for each in (url, other)} == {401}
        with (
            stranger(lambda request: passed_on(url, request | {"content": b'{"number":2}'})) as (proxy, _),
            pytest.raises(MoescopeError, match="did not prove the token"),
        ):
            Peer(proxy, TOKEN).call("POST", "notes", object, {"number": 1})
        assert (written, elsewhere) == ([{"number": 1}], [])


def test_an_old_or_altered_answer_is_not_believed():
    answers = []
    with guarded() as (url, _):

        def cached(request):
            answers.append(passed_on(url, request))
            return answers[0]

        def altered(request):
            return httpx.Response(200, headers=passed_on(url, request).headers, content=b"[1]")

        with stranger(cached) as (cache, _), stranger(altered) as (proxy, _):
            assert Peer(cache, TOKEN).call("GET", "notes", list) == []
            for address in (cache, proxy):
                with pytest.raises(MoescopeError, match="did not prove the token"):
                    Peer(address, TOKEN).call("GET", "notes", list)


def test_a_peer_that_hangs_does_not_keep_the_others_answers_back():
    release = threading.Event()
    answers, failures = ask_each(("quick", "hung"), lambda name: name == "quick" or release.wait(), seconds=1)
    release.set()
    assert (answers, failures) == ({"quick": True}, {"hung": "it does not answer within 1 s"})


def test_peers_are_a_list_of_hosts_and_ports(monkeypatch):
    monkeypatch.setenv("MOESCOPE_PEERS", "127.0.0.1:1, [::1]:2,localhost:1")
    assert resolve(load_settings({}).peers) == (["http://127.0.0.1:1", "http://[::1]:2"], {})
    for wrong in ("localhost", "http://localhost:1", "localhost:0", "localhost:65536", "a/b:1"):
        with pytest.raises(MoescopeError, match=r"bad setting peers: .*give each peer as HOST:PORT"):
            load_settings({"peers": wrong})
