"""Wall time of each command, beside a Python that only imports NumPy and Typer. The agent watches 61 x 256."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import httpx

from benchmarks.deployment import deployment, milliseconds
from benchmarks.ranks import Load
from tests.support.agent import eventually, free_port, process

BIN = Path(sys.executable).parent
COMMANDS = (
    'python -c "import numpy, typer"',
    "moescope --help",
    "rebalance --status",
    "moescope status",
    "moescope doctor",
    "moescope baseline export baseline.json",
    "moescope record -o load.json",
    "moescope report load.json",
    "moescope report TRACE --html report.html",
    "moescope replay TRACE --dir replayed",
    "rebalance plan load.json --devices 32 --slots 288 --format sglang -o plan.json",
    "moescope run --dir replayed --listen 127.0.0.1:0 -- true",
)


def demo_seconds(environment):
    address, started = f"127.0.0.1:{free_port()}", time.perf_counter()
    with process([BIN / "moescope", "demo", "--listen", address], env=environment, stdout=subprocess.DEVNULL):
        url = f"http://{address}/api/v1/heatmap"
        eventually(lambda: any(httpx.get(url, trust_env=False).json().get("counts", [[]])[0]))
        return time.perf_counter() - started


def main():
    trace = str(files("moescope") / "demo" / "granite.npz")
    print("| Command | Time |\n|---|---|")
    with deployment(Load(61, 256)) as (agent, ranks), ranks.running(), tempfile.TemporaryDirectory() as home:
        # An installed package has its bytecode.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{home}/bytecode"}
        watched = environment | {"MOESCOPE_DIR": agent.get("/api/v1/status").json()["dir"]}
        time.sleep(3)
        for command in COMMANDS:
            program, *arguments = shlex.split(command.replace("TRACE", shlex.quote(trace)))

            def once(command=(BIN / program, *arguments)):
                done = subprocess.run(command, cwd=home, env=watched, capture_output=True, text=True)
                assert done.returncode < 2, done.stderr

            once()
            print(f"| `{command}` | {milliseconds(once, 7):,.0f} ms |", flush=True)
        print(f"| `moescope demo`, to a full heatmap | {1000 * demo_seconds(environment):,.0f} ms |")


if __name__ == "__main__":
    main()
