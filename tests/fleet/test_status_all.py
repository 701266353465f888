import json

from tests.support.agent import eventually
from tests.support.commands import moescope, refusal
from tests.support.fleet import fleet_of


def test_the_fleet_is_listed_worst_first_with_each_agent_once(tmp_path):
    with fleet_of(tmp_path, 4) as fleet:
        well, ill = fleet.pod(0), fleet.pod(1, engine={"name": "other\x1b[2J"})
        fleet.agent(2)
        eventually(lambda: well.card["status"] == ill.card["status"] == "healthy")
        ill.engine.scale = 3
        eventually(lambda: ill.card["conditions"])
        here = "status", "--all", "--dir", well.folder.root

        listing = moescope(*here, "--fail-on", "warning")
        rows = listing.out.splitlines()[1:5]
        assert [row.split("  ")[0] for row in rows] == ["unreachable", "warning", "no engine", "healthy"]
        assert all(fleet.addresses[slot] in row for slot, row in zip((3, 1, 2, 0), rows, strict=True))
        assert "entropy_shift" in rows[1] and "\x1b" not in listing.out
        assert (listing.status, listing.err) == (1, "Failed on 1 unreachable, 1 warning, 1 no engine\n")

        listing = moescope(*here, "--model", "test", "--json", "--fail-on", "critical")
        assert [pod["status"] for pod in json.loads(listing.out)["pods"]] == ["unreachable", "healthy"]
        assert listing.status == 0 and "cannot go with --all" in refusal(*here, "--watch")
