"""Plans in a process of its own, which holds up no scrape and gives all of its memory back."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

from moescope.errors import MoescopeError
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement import Plan
from moescope_rebalance.placement.review import review

_TIMEOUT_SECONDS = 300  # The largest plan takes about a minute of one core.


def start_review(samples: Array, current: Placement, nodes: int, groups: int) -> Future[Plan]:
    """Its result may raise MoescopeError."""
    pool = ThreadPoolExecutor(1, "planning")
    try:
        return pool.submit(_run, pickle.dumps((samples, current, nodes, groups)))
    finally:
        pool.shutdown(wait=False)


def _run(arguments: bytes) -> Plan:
    command, environment = [sys.executable, "-P", "-m", __name__], os.environ | {"OMP_NUM_THREADS": "1"}
    try:
        child = subprocess.run(command, input=arguments, capture_output=True, env=environment, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MoescopeError(f"the planner failed: {error}") from None
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MoescopeError(f"the planner failed: {last_words or f'it ended with status {child.returncode}'}")
    plan: Plan = pickle.loads(child.stdout)
    return plan


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(review(*pickle.load(sys.stdin.buffer))))
