"""What a new pod takes from its peers, with real agents beside stand-in engines."""

import threading

import pytest

from moescope.api.fleet import EngineCard
from moescope.fleet import search_timing
from moescope.fleet.search import PEERS_A_ROUND, Search
from tests.support.agent import eventually
from tests.support.fleet import TOKEN, fleet_of, rebalance_all
from tests.support.strangers import passed_on, stranger


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(search_timing, "LONGEST_PAUSE_SECONDS", 1.0)


def established(fleet, slot, **options):
    pod = fleet.pod(slot, **options)
    items = {"baseline", "reference"} if pod.server else {"baseline"}
    eventually(lambda: pod.card["sound"] and items <= pod.card["offers"].keys())
    return pod


def test_replacing_every_pod_keeps_the_reference_the_baseline_a_freeze_and_a_change(tmp_path):
    with fleet_of(tmp_path, 2) as fleet:
        old = established(fleet, 0, checked=True)
        old.write("PUT", "/api/v1/baseline").raise_for_status()
        old.write("PUT", "/api/v1/control/freeze", {"frozen": True}).raise_for_status()
        status, _ = rebalance_all("--dir", old.folder.root, "--tau", 1.1, "--skip-unreachable", "--reason", "why not")
        assert status == 3  # The second address has no agent yet.
        baseline = old.get("/api/v1/baseline/load").json()["logical_count"]
        for slot in (1, 0):
            new = fleet.pod(slot, checked=True)
            eventually(lambda pod=new: pod.engine.tau == 1.1 and pod.journal("applied"))
            old.stop()
            old = new
        assert new.value("moe_checks_total", verdict="same") >= 1 and not new.value(
            "moe_checks_total", verdict="unknown"
        )
        assert new.get("/api/v1/baseline").json()["state"] == "pinned" and new.control["frozen"]
        assert new.get("/api/v1/baseline/load").json()["logical_count"] == baseline
        assert new.journal("applied")[0]["reason"] == "why not"

        # Its first check is judged against the first pod's, and a change for other routers is not for it.
        canary = fleet.pod(1, checked=True, damaged_row=3, engine={"busy": False, "digest": "retrained"})
        eventually(lambda: any("only on other routers" in entry["text"] for entry in canary.journal("noted")))
        assert canary.verdict == "broken" and canary.value("moe_checks_total", verdict="unknown") == 0
        assert not canary.control["pending"] and not canary.card["sound"]
        assert canary.get("/api/v1/fleet/reference").status_code == 400


@pytest.mark.slow
def test_a_fault_that_was_learned_while_the_peer_was_slow_is_found_once_it_answers(tmp_path):
    awake = threading.Event()
    with fleet_of(tmp_path, 2) as fleet:
        stable = established(fleet, 0, checked=True)
        with stranger(lambda request: awake.wait() and passed_on(stable.url, request)) as (slow, _):
            bad = {"checked": True, "damaged_row": 3, "engine": {"scale": 3, "digest": "scaled"}}
            canary = established(fleet, 1, peers=slow.removeprefix("http://"), **bad)
            assert (canary.verdict, canary.card["conditions"]) == ("unknown", [])
            assert "does not answer" in canary.get("/api/v1/status").json()["notes"][0]
            awake.set()
            eventually(lambda: {"model_broken", "entropy_shift"} <= set(canary.card["conditions"]))
        assert (stable.card["inherited"], stable.card["conditions"]) == ([], [])


def test_nothing_is_taken_without_the_token_from_another_model_or_from_a_suspect_peer(tmp_path):
    with fleet_of(tmp_path, 4) as fleet:
        others = [
            established(fleet, 0, token="another-token"),
            established(fleet, 1, engine={"name": "other"}),
            suspect := established(fleet, 2),
        ]
        suspect.engine.scale = 3
        eventually(lambda: suspect.card["harmed"])
        for pod in others:
            pod.write("PUT", "/api/v1/control/freeze", {"frozen": True}).raise_for_status()
        new = established(fleet, 3)
        eventually(lambda: new.value("moe_peer_requests_total", outcome="answered") >= 4)
        assert (new.card["inherited"], new.control["frozen"]) == ([], False)


@pytest.mark.slow
def test_a_pod_that_was_out_of_reach_catches_up_and_keeps_what_a_person_undoes_there(tmp_path):
    with fleet_of(tmp_path, 2) as fleet:
        first = established(fleet, 0, peers=fleet.addresses[0])
        away = established(fleet, 1, check={"enabled": False})
        assert rebalance_all("--dir", first.folder.root, "--freeze", "--tau", 1.1)[0] == 0
        eventually(lambda: away.engine.tau == 1.1 and away.control["frozen"])
        away.write("POST", "/api/v1/control/actions", {"reset": True}).raise_for_status()
        asked = away.value("moe_peer_requests_total", outcome="answered")
        eventually(lambda: away.value("moe_peer_requests_total", outcome="answered") >= asked + 2)
        assert away.engine.tau == 1
        assert rebalance_all("--dir", first.folder.root, "--unfreeze")[0] == 0
        eventually(lambda: not away.control["frozen"])


@pytest.mark.slow
def test_a_model_that_a_person_has_accepted_is_not_judged_by_its_peers_again(tmp_path):
    with fleet_of(tmp_path, 2) as fleet:
        established(fleet, 0, checked=True)
        tuned = fleet.pod(1, checked=True, damaged_row=3, engine={"digest": "tuned"})
        eventually(lambda: tuned.verdict == "broken")
        tuned.write("DELETE", "/api/v1/baseline").raise_for_status()
        asked = tuned.value("moe_peer_requests_total", outcome="answered")
        eventually(lambda: tuned.value("moe_peer_requests_total", outcome="answered") >= asked + 3)
        assert (tuned.verdict, tuned.card["inherited"]) == ("same", ["freeze"])


def test_a_round_asks_a_few_of_200_addresses_and_next_one_that_a_peer_has_named(tmp_path):
    with fleet_of(tmp_path, 200) as fleet:
        urls = [f"http://{address}" for address in fleet.addresses]
        ours = established(fleet, 199, peers="")
        other = fleet.pod(0, peers=ours.address, engine={"name": "other"})
        eventually(lambda: other.get("/api/v1/fleet/card").json()["others"])
        own = EngineCard(**ours.card), ours.engine.writer.identity.model
        findings = Search(fleet.addresses, TOKEN, "new", *own, {}, urls, 5, tmp_path).run()
    assert {*findings.cards, *findings.failures} == set(urls[:PEERS_A_ROUND])
    assert findings.unasked == [ours.url, *urls[PEERS_A_ROUND:-1]]


def test_an_old_reset_or_unfreeze_from_a_peer_leaves_alone_what_a_person_has_set_here(tmp_path):
    with fleet_of(tmp_path, 2) as fleet:
        old = established(fleet, 0, peers=fleet.addresses[0])
        new = fleet.pod(1, peers=old.address)
        new.write("PUT", "/api/v1/control/freeze", {"frozen": True}).raise_for_status()
        new.write("POST", "/api/v1/control/actions", {"tau": 1.05}).raise_for_status()
        decisions = [{"stamp": 1, "author": {}, "reset": True}, {"stamp": 2, "author": {}, "frozen": False}]
        old.write("POST", "/api/v1/fleet/decisions", {"now": 0, "decisions": decisions}).raise_for_status()
        eventually(lambda: new.card["decisions"] == [1, 2] and new.engine.tau == 1.05)
        assert new.control["frozen"] and new.control["in_force"] and not new.control["pending"]


def test_an_agent_that_restarts_keeps_its_own_reference(tmp_path):
    with fleet_of(tmp_path, 2) as fleet:
        established(fleet, 0, checked=True)
        pod = established(fleet, 1, checked=True, own_process=True)
        eventually(lambda: pod.verdict == "same")
        pod.process.terminate(), pod.process.wait()
        again = fleet.agent(1, folder=pod.folder)
        eventually(lambda: again.get("/api/v1/fleet/card").json()["engines"] and again.verdict == "same")
        assert again.value("moe_peer_requests_total", outcome="answered")
        assert [entry["action"] for entry in again.journal("noted")].count("reference") == 1
