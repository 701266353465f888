"""What a check of real Granite costs in `vllm serve`, beside a plain request of its size. It needs tests/rigs/vllm."""

import secrets
import statistics
import tempfile
import time
from pathlib import Path

from moescope.exchange.folder import Folder
from moescope.formats.check import read_check
from tests.support.agent import running_agent
from tests.support.checks import checked, latest
from tests.support.models import GRANITE
from tests.support.vllm import EAGER, serving

ROUNDS = 5


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as place:
        home, folder = Path(place), Folder(Path(place, "exchange"))
        (home / "agent.yaml").write_text(f"state_dir: {home / 'state'}")
        with (
            running_agent(folder, "--config", home / "agent.yaml") as agent,
            serving(home, GRANITE, *EAGER, "--max-num-batched-tokens", 512, folder=folder, tokenizer=True) as server,
        ):
            latest(agent)
            checked("--dir", folder.root, "-o", home / "check.npz")
            given = read_check(home / "check.npz").input
            work = {
                "A plain request": lambda: server.complete(
                    given.prompt, len(given.answer), cache_salt=secrets.token_hex()
                ),
                "`moescope check`": lambda: checked("--dir", folder.root),
            }
            plain, check = map(
                statistics.median, zip(*([*map(timed, work.values())] for _ in range(ROUNDS)), strict=True)
            )
    print("| " + " | ".join(work) + " | Ratio | Target |\n|---|---|---|---|")
    print(f"| {plain:.2f} s | {check:.2f} s | {check / plain:.2f} | 1.2 |")


if __name__ == "__main__":
    main()
