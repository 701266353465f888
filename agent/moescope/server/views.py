"""The routes that only show what the agent sees."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Literal

from fastapi import APIRouter, Response
from pydantic_core import to_json

from moescope import __version__
from moescope.api.check import CheckStatus
from moescope.api.state import STATES
from moescope.api.status import EngineStatus, EngineTimeline, Heatmap, PlacementStatus, RankStatus, RecentTrends, Status
from moescope.control.checks.targets import SERVERS
from moescope.control.loop import ControlLoop
from moescope.demo.fault import Fault
from moescope.errors import MoescopeError
from moescope.exchange.rank import RankState
from moescope.formats import load_document
from moescope.health.verdict import numbers
from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor
from moescope.monitor.status import agent_status, engine_status
from moescope.routing.measures import Measures, balancedness, layer_mean, ratio, step_time_quantile
from moescope.routing.steps import PHASES
from moescope.server import past
from moescope.server.agent import Agent
from moescope.server.past import rounded

_INDIRECT = {
    "recomputed": "the routes are recomputed from the logits",
    "sampled": "the routes are recomputed from the logits, and in large steps from a sample of the tokens",
}


def router(agent: Agent, fault: Fault | None) -> APIRouter:
    routes = APIRouter()
    monitor = agent.monitor

    @routes.get("/status", response_model=Status)
    def status(model: str | None = None, engine: str | None = None) -> Response:
        """The agent, its GPUs, and the signals, conditions and controller of each engine with these labels."""
        with monitor.lock:
            settings = monitor.settings()
            engines = matching(monitor, model, engine)
            answer = Status(
                version=__version__,
                dir=str(monitor.folder.root),
                profile=settings.profile,
                window_seconds=settings.window_seconds,
                problems=agent.problems,
                notes=[*monitor.notes, *agent.fleet.notes],
                demo=fault.model_dump() if fault else None,
                engines=[_engine(found, agent.control) for found in engines],
                status=agent_status(engines),
                gpus=agent.gpus.snapshot(),
                gpu_problem=agent.gpus.problem,
                time=time.time(),
                age_seconds=time.monotonic() - min([agent.ticked, *(found.now for found in engines)]),
                has_peers=bool(settings.peers),
            )
        return json_response(answer)

    @routes.get("/heatmap", response_model=Heatmap)
    def heatmap(
        model: str | None = None,
        engine: str | None = None,
        latest: bool = False,
        at: float | None = None,
        baseline: bool = False,
    ) -> Response:
        """The routes of each layer and expert in the window, or around the Unix time `at`.

        With `latest`, a window in which a fault began or ended is cut to the tokens since then.
        """
        with monitor.lock:
            found = monitor.find(model, engine)
            turn = monitor.timelines[found.key].turn_within(found.now - monitor.settings().window_seconds)
            answer = past.heatmap_now(found, turn if latest else None) if at is None else past.heatmap_at(found, at)
            answer.baseline = past.baseline_shares(found) if baseline else None
        return json_response(answer)

    @routes.get("/history", response_model=RecentTrends)
    def history(
        model: str | None = None,
        engine: str | None = None,
        layer: int | None = None,
        span: Literal["recent", "hour"] = "recent",
        packed: bool = False,
    ) -> Response:
        """The last two minutes or hour of the trends: the mean of layers, or one `layer` with its experts' shares."""
        with monitor.lock:
            found = monitor.find(model, engine)
            points, now, layers = (
                found.history.points(hour=span == "hour"),
                found.now,
                found.model.layers,
            )
        return json_response(past.trends(points, layers, layer, now, packed=packed))

    @routes.get("/timeline", response_model=EngineTimeline)
    def timeline(model: str | None = None, engine: str | None = None) -> Response:
        """The engine's episodes and restarts since the agent started, and its journal of actions."""
        with monitor.lock:
            found = monitor.find(model, engine)
            answer = past.timeline(monitor.timelines[found.key], agent.control.journal.of(found.labels))
        return json_response(answer)

    @routes.get("/load")
    def load(
        model: str | None = None, engine: str | None = None, over: Literal["total", "window"] = "total"
    ) -> Response:
        """A load file of all that the engine has routed, or of the sliding window."""
        with monitor.lock:
            found = monitor.find(model, engine)
            facts, tally = found.model, found.window if over == "window" else found.totals()
        if not tally.counts.any():
            raise MoescopeError(f"the engine has routed nothing {'in the window' if over == 'window' else 'yet'}")
        return json_response(load_document(facts, tally))

    @routes.get("/placement", response_model=PlacementStatus)
    def placement(model: str | None = None, engine: str | None = None) -> Response:
        """The logical expert in each slot of each routed layer, -1 for none. `slots` is null if that is unknown."""
        with monitor.lock:
            found = monitor.find(model, engine)
            layers, placed, partial = found.model.layers, found.placement, found.partial
        devices, slots = (placed.devices, placed.slots.tolist()) if placed else (None, None)
        return json_response(PlacementStatus(layers, devices, slots, partial))

    return routes


def matching(monitor: Monitor, model: str | None, engine: str | None) -> list[Engine]:
    return [each for each in monitor.engines if model in (None, each.labels[0]) and engine in (None, each.labels[1])]


def json_response(answer: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """NaN becomes null. FastAPI's own way would first check every number of a large answer."""
    return Response(to_json(answer, inf_nan_mode="null"), status, headers, "application/json")


def _engine(engine: Engine, control: ControlLoop) -> EngineStatus:
    model, identity, window = engine.model, engine.latest.identity, past.shown_window(engine)
    measures = past.by_measure(engine.measures if window is engine.window else Measures.of(window, model.top_k))
    return EngineStatus(
        *engine.labels,
        kind=identity.kind,
        version=identity.version,
        checkpoint=model.fingerprint,
        layers=model.layers,
        experts=model.experts,
        top_k=model.top_k,
        up=engine.up,
        stale=engine.stale,
        partial=engine.partial,
        age_seconds=engine.age,
        ranks=[_rank(state, engine.now) for state in engine.ranks],
        window_tokens=window.tokens.max(),
        tokens_per_second=dict(zip(PHASES, engine.tokens_per_second.tolist(), strict=True)),
        step_p95_seconds={p: step_time_quantile(b, 0.95) for p, b in zip(PHASES, window.step_buckets, strict=True)},
        activation_ratios=model.activation_ratios(),
        overflow_kind="dropped" if window.droppable.any() else "modelled",
        device_shares=rounded(ratio(window.device_routes.sum(axis=0), window.device_routes.sum())),
        balancedness=balancedness(window.device_routes),
        mean={name: layer_mean(values) for name, values in measures.items()},
        by_layer={name: rounded(values) for name, values in measures.items()},
        health=engine.health.describe(engine.stale),
        control=control.describe(engine),
        check=_check(engine, control),
        counting=engine.counting,
        hook_notes=list(_hook_notes(engine)),
        status=(status := engine_status(engine)),
        status_text=STATES[status].text,
    )


def _check(engine: Engine, control: ControlLoop) -> CheckStatus | None:
    status = control.of(engine).checker.describe()
    checked = engine.latest.identity.kind in SERVERS or status.worst  # The demo brings its own checks.
    return status if checked else None


def _hook_notes(engine: Engine) -> Iterator[str]:
    for method, layers in engine.counting.items():
        if method in _INDIRECT:
            yield f"The kernel routes by itself in {numbers('layer', layers)}, so {_INDIRECT[method]}."
    parts = {part: why for rank in engine.ranks for part, why in rank.reports.unavailable.items()}
    yield from (f"The hook counts without {part}: {why}" for part, why in parts.items())


def _rank(state: RankState, now: float) -> RankStatus:
    who = state.identity
    reports = {name: getattr(state.reports, name) for name in ("process", "error", "unseen", "note", "steering")}
    return RankStatus(who.rank, max(0, now - state.beat), who.gpus, instance=state.instance, **reports)
