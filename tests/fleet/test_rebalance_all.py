"""`rebalance --all` on real agents."""

import getpass
import json
import signal

import pytest

from moescope.api.control import JournalEntry
from moescope.control.journal import Journal
from tests.support.agent import eventually
from tests.support.control import rebalance
from tests.support.fleet import TOKEN, fleet_of, rebalance_all, rebalancing_all

PENDING = 3
slow = pytest.mark.slow


def taus(pods):
    return [pod.engine.tau for pod in pods]


def test_a_change_is_tried_in_one_pod_kept_in_all_and_reset(tmp_path):
    with fleet_of(tmp_path, 3) as fleet:
        pods = [fleet.pod(slot, checked=True, engine={"busy": slot < 2}) for slot in range(3)]
        pods[2].engine.step(2048)
        # With its folder alone, as by `kubectl exec`. The idle pod takes the change up with its check.
        status, text = rebalance_all("--dir", pods[2].folder.root, "--tau", 1.1, "--ttl", "1h", "--reason", "ticket 7")
        assert (status, taus(pods)) == (0, [1.1] * 3)
        assert "in waves of 1, 2." in text and "tokens and a check" in text and "Loss on the check" in text
        for pod in pods:
            assert 3000 < pod.control["in_force"][0]["expires_in"] <= 3600
            (entry,) = pod.journal("applied")
            assert (entry["by"].partition("@")[0], entry["reason"]) == (getpass.getuser(), "ticket 7")
        assert ": ticket 7)" in rebalance("--dir", pods[0].folder.root, "--status").stdout

        # From a laptop that knows only the peers and the token.
        laptop = {"MOESCOPE_PEERS": ",".join(fleet.addresses), "MOESCOPE_TOKEN": TOKEN}
        status, text = rebalance_all("--reset", "--freeze", "--wait", 4, "--json", **laptop)
        outcomes = sorted(json.loads(text)["pods"].values())
        assert (status, outcomes) == (PENDING, ["idle; it takes this up before its next step", "reset", "reset"])
        pods[2].engine.step()
        assert taus(pods) == [1] * 3 and all(pod.control["frozen"] for pod in pods)


@pytest.mark.parametrize("harm", ["check", pytest.param("traffic", marks=slow)])
def test_one_pod_that_gets_worse_brings_back_what_each_had_before(tmp_path, harm):
    with fleet_of(tmp_path, 2) as fleet:
        first = fleet.pod(0, checked=harm == "check")
        last = fleet.pod(1, checked=harm == "check", engine={"busy": harm == "traffic"})
        first.write("POST", "/api/v1/control/actions", {"tau": 1.05}).raise_for_status()
        eventually(lambda: first.engine.tau == 1.05)
        if harm == "check":
            last.server.loss_per_tau = 5
        status, text = rebalance_all("--url", first.url, "--tau", 1.1 if last.server else 4, MOESCOPE_TOKEN=TOKEN)
        assert status == 2
        if harm == "check":
            assert f"({last.address}): the loss on the check rose from 2.00 to 2.50" in text
            assert "It was undone in 2 pods" in text and first.journal("rolled_back")
            last.engine.step()
        else:
            assert "entropy" in text and "It was undone in 1 pod, and no other was touched" in text
        eventually(lambda: taus([first, last]) == [1.05, 1])
        assert first.card["decisions"] == last.card["decisions"] == []


@pytest.mark.parametrize(
    "death", ["command killed", *(pytest.param(each, marks=slow) for each in ("interrupted", "agent killed"))]
)
def test_a_change_that_nobody_sees_through_ends_by_itself(tmp_path, death):
    with fleet_of(tmp_path, 2) as fleet:
        first = fleet.pod(0, own_process=True, controller__lease_seconds="4")
        idle = fleet.pod(1, engine={"busy": False})  # It keeps the second wave waiting.
        with rebalancing_all("--dir", first.folder.root, "--tau", 1.1, "--wait", 100) as run:
            eventually(lambda: idle.control["pending"])
            assert first.engine.tau == 1.1
            if death == "agent killed":
                first.process.kill()
            else:
                run.send_signal(signal.SIGINT if death == "interrupted" else signal.SIGKILL)
            text = run.communicate()[0]
        assert {"interrupted": "was undone in 2 pods", "agent killed": "lapse by themselves"}.get(death, "") in text
        eventually(lambda: first.engine.tau == 1 and not idle.control["pending"])
        idle.engine.step()
        assert idle.engine.tau == 1 and idle.journal("lapsed" if death == "agent killed" else "rolled_back")


@slow
def test_nothing_changes_while_a_pod_is_out_of_reach_or_cannot_do_it(tmp_path):
    with fleet_of(tmp_path, 4) as fleet:
        pods = [fleet.pod(0), fleet.pod(1, engine={"refusals": {"cooldown": "steering is not armed"}})]
        other = fleet.pod(2, engine={"name": "other"})
        here = ("--dir", pods[0].folder.root)
        status, text = rebalance_all(*here, "--tau", 1.1)
        assert status == 2 and f"no change was made; {fleet.addresses[3]}: it does not answer" in text
        status, text = rebalance_all(*here, "--cooldown", "--skip-unreachable")
        assert status == 2 and f"({pods[1].address}): steering is not armed" in text
        assert [pod.control["journal"] for pod in pods] == [[], []]

        status, text = rebalance_all(*here, "--tau", 1.1, "--skip-unreachable")
        assert status == PENDING and f"Missed 1 pod: {fleet.addresses[3]}" in text
        assert taus([*pods, other]) == [1.1, 1.1, 1]


def test_bad_input_is_refused_with_the_reason(tmp_path):
    with fleet_of(tmp_path, 1) as fleet:
        alone = fleet.pod(0, peers="")
        for arguments, variables, reason in (
            (("--dir", alone.folder.root, "--freeze"), {}, "set `peers`"),
            (("--url", alone.url, "--freeze"), {}, "needs the token"),
            (("--url", alone.url, "--freeze"), {"MOESCOPE_TOKEN": "wrong"}, "did not prove the token"),
            (("--url", alone.url, "--freeze", "--reason", "two\nlines"), {}, "must be one line"),
            (("--url", alone.url, "--status"), {}, "moescope status --all"),
        ):
            status, text = rebalance_all(*arguments, **variables)
            assert status == 2 and reason in text
        assert not alone.control["frozen"]


def test_a_journal_that_names_no_authors_still_opens(tmp_path):
    entry = {"time": 1, "model": "m", "engine": "e", "action": "tau", "source": "manual", "outcome": "applied"}
    (path := tmp_path / "journal.jsonl").write_text(json.dumps(entry | {"version": 1, "text": "tau 2"}) + "\n")
    assert Journal(path).of(("m", "e")) == [JournalEntry(**entry, text="tau 2")]
