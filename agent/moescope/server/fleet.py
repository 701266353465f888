"""The routes that peers call, and those behind `rebalance --all` and `moescope status --all`."""

from __future__ import annotations

import io
import time
from typing import Annotated

from fastapi import APIRouter, Response

from moescope.api.fleet import Card, CommandStatus, Decisions, FleetRequest, Survey, TrialRequest, TrialStatus
from moescope.errors import printable
from moescope.fleet.decisions import on_our_clock
from moescope.formats import load_document
from moescope.formats.check import dump_check
from moescope.server.agent import Agent
from moescope.server.bodies import as_json
from moescope.server.views import json_response

DecisionsBody = Annotated[Decisions, as_json(Decisions)]
FleetBody = Annotated[FleetRequest, as_json(FleetRequest)]
TrialBody = Annotated[TrialRequest, as_json(TrialRequest)]


def router(agent: Agent) -> APIRouter:
    routes = APIRouter(prefix="/fleet")
    monitor, fleet = agent.monitor, agent.fleet

    @routes.get("/card")
    def card() -> Card:
        """This agent and its engines, in brief."""
        with monitor.lock:
            return fleet.card()

    @routes.post("/survey")
    def survey() -> Survey:
        """The card of this agent and of every peer. It asks them all, and so needs the token."""
        return fleet.survey()

    @routes.get("/reference", response_class=Response)
    def reference(model: str | None = None, engine: str | None = None) -> Response:
        """The reference check, as a file, while this engine is sound."""
        with monitor.lock:
            check = fleet.inheritance(monitor.find(model, engine)).offered_reference()
        dump_check(file := io.BytesIO(), check)
        return Response(file.getvalue(), media_type="application/octet-stream")

    @routes.get("/baseline")
    def baseline(model: str | None = None, engine: str | None = None) -> Response:
        """The baseline, as a load file, while this engine is sound."""
        with monitor.lock:
            found = monitor.find(model, engine)
            offered = fleet.inheritance(found).offered_baseline()
        return json_response(load_document(offered.origin or found.model, offered.tally))

    @routes.get("/decisions")
    def decisions(model: str | None = None, engine: str | None = None) -> Decisions:
        """What `rebalance --all` has set for this model, and still holds."""
        with monitor.lock:
            return Decisions(time.time(), fleet.member(monitor.find(model, engine)).log.decisions)

    @routes.post("/decisions")
    def decide(sent: DecisionsBody, model: str | None = None, engine: str | None = None) -> None:
        """Carries out the decisions that are news, and hands them on to peers that ask."""
        with monitor.lock:
            fleet.member(monitor.find(model, engine)).take(on_our_clock(sent), from_command=True)

    @routes.put("/trial")
    def start_trial(order: TrialBody, model: str | None = None, engine: str | None = None) -> TrialStatus:
        """Tries changes in this pod, on a lease."""
        with monitor.lock:
            return fleet.member(monitor.find(model, engine)).start_trial(order).status()

    @routes.post("/trial/{id}")
    def renew_trial(id: str, model: str | None = None, engine: str | None = None) -> TrialStatus:
        """Renews the lease, and says how the changes are doing."""
        with monitor.lock:
            trial = fleet.member(monitor.find(model, engine)).trial(id)
            trial.renew()
            return trial.status()

    @routes.delete("/trial/{id}")
    def undo_trial(id: str, why: str = "it was undone", model: str | None = None, engine: str | None = None) -> None:
        """Ends the changes, if they are on trial here."""
        with monitor.lock:
            fleet.member(monitor.find(model, engine)).undo_trial(printable(why), id)

    @routes.post("/commands")
    def start(order: FleetBody) -> CommandStatus:
        """Starts a `rebalance --all`. It goes on only while its progress is asked for."""
        with monitor.lock:
            return fleet.start(order).progress()

    @routes.post("/commands/{id}")
    def progress(id: str) -> CommandStatus:
        """How far it has come."""
        with monitor.lock:
            return fleet.commands.find(id).progress()

    @routes.delete("/commands/{id}")
    def cancel(id: str) -> None:
        """Undoes it, unless every pod has passed already."""
        with monitor.lock:
            fleet.commands.find(id).cancel("it was interrupted")

    return routes
