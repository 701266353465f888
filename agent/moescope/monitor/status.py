"""Each engine's status, and the agent's. An engine that is not being watched is never healthy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moescope.api.state import State, worst_state
from moescope.monitor.engine import Engine

COVERED = 0.95  # of the scheduled tokens. A rank's last step may be on its way, so a few are always missing.


def engine_status(engine: Engine) -> State:
    if engine.stale or not (engine.ranks or engine.replayed):
        return "stalled" if engine.ranks else "gone"
    health = engine.health
    held = {verdict.condition: verdict.severity for verdict in health.verdicts}
    if any(severity == "critical" for condition, severity in held.items() if condition != "engine_stalled"):
        return "critical"
    if "engine_stalled" in held:
        return "stalled"
    if "warning" in held.values():
        return "warning"
    if blind := blindness(engine):
        return blind
    if _is_partly_seen(engine):
        return "partly_seen"
    if not (engine.window.tokens.any() or is_finished_replay(engine)):
        return "idle"
    return "healthy" if health.assured else "learning"


def is_finished_replay(engine: Engine) -> bool:
    return engine.replayed and not engine.ranks


def blindness(engine: Engine) -> State | None:
    """Why none of a running engine's tokens would be judged, if that is so."""
    reports = [rank.reports for rank in engine.ranks]
    if reports and (all(own.error for own in reports) or engine.counting.keys() == {"unseen"}):
        return "unseen"
    paused = (
        (own.progress and own.progress.paused) or (own.steering and "paused" in own.steering.actions) for own in reports
    )
    return "paused" if any(paused) else None


def agent_status(engines: Sequence[Engine]) -> State:
    """The worst of its engines'. Beside a running one, an engine that has ended counts only if it died and has had no
    successor."""
    running = [engine for engine in engines if engine.ranks]
    successor = max((engine.latest.started for engine in running), default=None)
    return worst_state(
        engine_status(engine)
        for engine in engines
        if engine.ranks or successor is None or (engine.killed and engine.latest.beat > successor)
    )


def _is_partly_seen(engine: Engine) -> bool:
    tokens = engine.window.tokens
    missing = engine.partial or not (engine.up or engine.replayed) or "unseen" in engine.counting
    return bool(missing or tokens.min() == 0 < tokens.max() or np.any(engine.measures.coverage < COVERED))
