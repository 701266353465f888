"""What an engine's ranks say about checking it: its replicas, and who holds a layer or an expert."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moescope.api.check import CheckReport
from moescope.control.checks.problems import NotReady
from moescope.control.checks.replica import Replica
from moescope.errors import MoescopeError
from moescope.health.verdict import numbers
from moescope.monitor.engine import Engine
from moescope.routing.actions import ROUTER_ACTIONS

SERVERS = ("vllm", "sglang")
_NO_API = "no HTTP server of this engine is known here: it has none, or one on a socket file or on another machine"
_API_ELSEWHERE = (
    "the engine runs in several pods, and its HTTP server is not known in this one. The agent beside that server "
    "checks these ranks too, by the loss and the list but not by their routers"
)


def replicas_of(engine: Engine) -> list[Replica]:
    """Those with ranks here, and then the others that their server reaches.

    Raises NotReady while that may change by itself, and otherwise MoescopeError.
    """
    if engine.latest.identity.kind not in SERVERS:
        raise MoescopeError(
            "only vLLM and SGLang are checked live; in a program, call moescope.check(model, tokenizer)"
        )
    if not engine.up:
        raise NotReady("a rank of the engine is not running, or has stopped recording")
    found: dict[int, Replica] = {}
    for rank in engine.ranks:
        facts, steering = rank.reports.checkable, rank.reports.steering
        if why := rank.reports.unavailable.get("checks") or rank.reports.unavailable.get("logits"):
            raise MoescopeError(f"the hook cannot follow a check in this release: {why}")
        if facts is None:
            raise NotReady("the engine has not warmed up yet, or its hook is of an earlier release")
        if facts.refusal or facts.api is None:
            raise MoescopeError(facts.refusal or (_API_ELSEWHERE if engine.partial else _NO_API))
        if steering and "paused" in steering.actions:
            raise MoescopeError("the hook is paused; run `rebalance --reset`")
        known = found.get(facts.replica, Replica(facts, rank.identity, []))
        room = known.facts.room_for_loss and facts.room_for_loss
        found[facts.replica] = Replica(replace(known.facts, room_for_loss=room), known.engine, [*known.ranks, rank])
    here = list(found.values())
    return here + _elsewhere(here)


def _elsewhere(here: list[Replica]) -> list[Replica]:
    """Their memory is not known. They run the same settings as the replicas here, whose free memory stands for it."""
    first, room = here[0], all(replica.facts.room_for_loss for replica in here)
    if first.facts.route is None:
        return []
    others = set(range(min(first.facts.routes, first.engine.ranks))) - {replica.facts.route for replica in here}
    offset = first.facts.replica - first.facts.route
    facts = (replace(first.facts, replica=route + offset, route=route, room_for_loss=room) for route in sorted(others))
    return [Replica(each, first.engine, []) for each in facts]


def tuning_of(engine: Engine) -> str:
    """The digest of the steering that changes the routers, or nothing. Ranks that disagree give several."""
    reports = (rank.reports.steering for rank in engine.ranks)
    return "+".join(sorted({each.digest for each in reports if each and set(each.actions) & set(ROUTER_ACTIONS)}))


def with_holders(report: CheckReport, engine: Engine) -> CheckReport:
    """Names the ranks and the GPUs that hold what it blames."""
    if report.layer is None or report.layer not in engine.model.layers or report.ranks:
        return report
    ranks = [(rank, facts) for rank in engine.ranks if (facts := rank.reports.checkable)]
    ranks = [(rank, facts) for rank, facts in ranks if report.layer in rank.identity.model.layers]
    groups = {facts.group for _, facts in ranks if facts.replica == report.replica}
    # Replicas have their own attention and routers, but those of one group share the experts.
    holders = [
        r for r, facts in ranks if (facts.group in groups if report.experts else facts.replica == report.replica)
    ]
    if report.experts and (placement := engine.placement) and all(facts.device is not None for _, facts in ranks):
        slots = placement.slots[engine.model.layers.index(report.layer)].reshape(placement.devices, -1)
        devices = np.flatnonzero(np.isin(slots, report.experts).any(axis=1)).tolist()
        holders = [rank for rank, facts in ranks if facts.group in groups and facts.device in devices]
    numbered, gpus = [rank.identity.rank for rank in holders], sorted({g for r in holders for g in r.identity.gpus})
    summary = report.summary
    if holders and (gpus or holders[0].identity.ranks > 1):
        summary += f" Held by {numbers('rank', numbered)}" + (f", on {gpus[0]}." if len(gpus) == 1 else ".")
    return replace(report, summary=summary, ranks=numbered, gpus=gpus)
