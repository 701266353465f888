"""What `rebalance --all` takes on 200 pods beyond its measuring, and what it costs the agent that carries it out."""

import math
import os
import tempfile
import time
from pathlib import Path

import psutil

from moescope.exchange.folder import Folder
from tests.support.agent import running_agent
from tests.support.fleet import TOKEN, rebalancing_all
from tests.support.stand_in_peers import stand_in_peers

PODS = 200


def main():
    with tempfile.TemporaryDirectory() as place, stand_in_peers(PODS) as peers:
        folder = Folder(Path(place, "exchange"))
        settings = {"PEERS": ",".join(peer.address for peer in peers), "TOKEN": TOKEN, "STATE_DIR": f"{place}/state"}
        variables = {f"MOESCOPE_{name}": value for name, value in settings.items()}
        with running_agent(folder, env=os.environ | variables) as agent:
            process = psutil.Process(agent.process.pid)
            started, cpu, memory = time.perf_counter(), sum(process.cpu_times()[:2]), process.memory_info().rss
            with rebalancing_all("--dir", folder.root, "--tau", 1.1) as run:
                text = run.communicate()[0]
            assert all(peer.changed_until == math.inf for peer in peers), text
            seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu
            grown = (process.memory_info().rss - memory) / 2**20
    print("| Pods | Time | The agent's CPU time | Its memory grows by |\n|---|---|---|---|")
    print(f"| {PODS} | {seconds:.1f} s | {cpu:.1f} s | {grown:.0f} MiB |")


if __name__ == "__main__":
    main()
