"""The sidecar's main process. If it ended, the pod would leave its Service, so it outlives whatever the agent does."""

from __future__ import annotations

import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from moescope.atomic import replacing
from moescope.kube import paths
from moescope.kube.commands import LIMIT_VARIABLE, guard_memory

_TICK = 0.25
_MAX_DELAY = 30.0
_GRACE = 5.0
# The kernel kills every process of a container that runs out of memory. The rest is for the state volume, this
# process and `kubectl exec`.
_MEMORY_SHARE = 0.65
_log = logging.getLogger("moescope.sidecar")


def choose_settings(target: Path, mounted: Path, variant: str, fallback: str) -> None:
    """Keeps `target` equal to the pod's variant of the chart's settings, else the default ones, else `fallback`.

    The mount is empty in a namespace that the chart does not list, and after an uninstall. The fallback has no
    automation and no router settings, so both then stop.
    """
    candidates = (mounted / f"{name}.yaml" for name in (variant, "default"))
    source = next((path for path in candidates if path.exists()), None)
    content = source.read_bytes() if source else fallback.encode()
    if not target.exists() or target.read_bytes() != content:
        with replacing(target) as file:
            file.write(content)
        _log.info("settings are from %s", source or "the pod itself: the chart's ConfigMap is not in this namespace")


class Supervisor:
    def __init__(self, command: Sequence[str], memory_limit: float, chore: Callable[[], None]) -> None:
        self._command, self._memory_limit, self._chore = command, memory_limit, chore
        self._agent: subprocess.Popen[bytes] | None = None
        self._started = self._due = -math.inf
        self._delay = 0.0
        self._stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        said: set[str] = set()
        while not self._stopping:
            for step in (self._chore, self._watch):
                try:
                    step()
                except Exception as error:
                    if repr(error) not in said:
                        said.add(repr(error))
                        _log.error("%r", error)
            time.sleep(_TICK)
        self._end_agent()

    def guard_commands(self) -> None:
        """Runs for good, in a thread of its own, since it has to look more often than the rest."""
        while True:
            agent = self._agent
            time.sleep(guard_memory(self._memory_limit, {os.getppid(), os.getpid(), agent.pid if agent else 0}))

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _watch(self) -> None:
        now = time.monotonic()
        if self._agent is None:
            if now >= self._due:
                self._started = now
                self._agent = subprocess.Popen(self._command)
        elif self._agent.poll() is not None:
            steady = now - self._started > 2 * _MAX_DELAY
            self._delay = _TICK if steady else min(max(2 * self._delay, _TICK), _MAX_DELAY)
            _log.warning("the agent ended with status %d; restarting in %g s", self._agent.returncode, self._delay)
            self._agent, self._due = None, now + self._delay
        elif _resident_bytes(self._agent.pid) > _MEMORY_SHARE * self._memory_limit:
            _log.warning("the agent is near the container's memory limit; raise sidecar.memory")
            self._end_agent()

    def _end_agent(self) -> None:
        if self._agent:
            self._agent.terminate()  # lets it store its baseline
            with suppress(subprocess.TimeoutExpired):
                self._agent.wait(_GRACE)
            self._agent.kill()


def _resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s sidecar: %(message)s")
    env = os.environ

    def chore() -> None:
        target = Path(env["MOESCOPE_CONFIG"])
        choose_settings(target, Path(paths.SETTINGS), env["SIDECAR_VARIANT"], env["SIDECAR_FALLBACK"])

    limit = float(env.get(LIMIT_VARIABLE) or 0)
    supervisor = Supervisor(["moescope", "agent"], limit or math.inf, chore)
    if limit:
        threading.Thread(target=supervisor.guard_commands, daemon=True).start()
    supervisor.run()


if __name__ == "__main__":
    main()
