import os
import shutil

from moescope.exchange.folder import Folder
from moescope.exchange.writer import RankWriter
from moescope.monitor.state import default_state_dir
from tests.support.agent import eventually, identity, random_steps, running_agent


def publish(folder, steps):
    writer = RankWriter(folder, identity())
    writer.add(random_steps(writer.identity.model, steps, tokens=256))
    writer.publish()
    return writer


def test_the_baseline_and_the_journal_outlast_the_exchange_folder(folder):
    with running_agent(folder) as agent:
        eventually(lambda: publish(folder, 8) and agent.value("moe_baseline_ready"))
        agent.write("PUT", "/api/v1/control/freeze", {"frozen": True})
    shutil.rmtree(folder.root)
    _writer = publish(folder, 1)
    with running_agent(folder) as agent:
        assert agent.value("moe_baseline_ready") == 1
        assert agent.get("/api/v1/control").json()["engines"][0]["journal"][0]["text"] == "automation frozen"


def test_each_exchange_folder_has_its_own(tmp_path):
    assert default_state_dir(Folder(tmp_path / "a" / "same")) != default_state_dir(Folder(tmp_path / "b" / "same"))


def test_state_in_the_exchange_folder_is_merged_in_and_then_gone(folder):
    lasting, inside = default_state_dir(folder), folder.agent / "state"
    inside.mkdir(parents=True)
    files = [(inside, "old.json"), (lasting, "old.json"), (lasting, "new.json"), (inside, "new.json")]
    for written, (place, name) in enumerate([*files, (lasting, "journal.jsonl"), (inside, "journal.jsonl")]):
        (place / name).write_text(f"{written}\n")
        os.utime(place / name, (written, written))
    assert default_state_dir(folder) == lasting and not inside.exists()
    found = {path.name: path.read_text().split() for path in lasting.iterdir()}
    assert found == {"old.json": ["1"], "new.json": ["3"], "journal.jsonl": ["4", "5"]}


def test_without_a_home_to_write_to_the_state_stays_in_the_exchange_folder(folder, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    assert default_state_dir(folder) == folder.agent / "state"
    assert "set state_dir" in caplog.text
