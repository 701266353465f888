"""The control loop: one job at a time for each engine, a person's before the controller's."""

from __future__ import annotations

import math
import time
from collections import deque
from functools import partial
from typing import Any

from moescope.control.advice import advice, calls
from moescope.control.automatic import Automatic, allowed
from moescope.control.channel import Link
from moescope.control.jobs import Job
from moescope.control.journal import Journal
from moescope.control.manual import Request, carry_out
from moescope.errors import MoescopeError
from moescope.exchange.frames import replace_file
from moescope.monitor.engine import Engine
from moescope.monitor.ledger import Key
from moescope.monitor.monitor import Monitor
from moescope.routing.tuning import ACTIONS

_SHOWN_ENTRIES = 20


class Control:
    """One engine's share of the loop."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.automatic = Automatic(link)
        self.manual: Job | None = None
        self._own: Job | None = None

    def tick(self, now: float, frozen: bool) -> None:
        link = self.link
        link.tick(now)
        may = allowed(link.settings())
        link.drop([c for c in link.of("automatic") if c.action not in may], "lapsed", "it is no longer in `auto`")
        if self._own and (frozen or self.automatic.action not in may):
            self._own.cancel("automation was stopped")
        if self.manual and self.manual.running:
            self.manual.advance()
        elif self._own and self._own.running:
            self._own.advance()
        elif not frozen and (job := self.automatic.next_job(now)):
            self._own = job
            job.advance()

    def start(self, request: Request) -> Job:
        self.cancel("a later request took its place; `rebalance --status` shows what is in force")
        limits = self.link.settings().controller
        # Without the longer rest, the controller would undo a reset at once.
        self.automatic.rest(limits.review_seconds if request.reset else limits.pause_seconds)
        self.manual = Job(partial(carry_out, request, self.link))
        self.manual.advance()
        return self.manual

    def cancel(self, why: str) -> None:
        for job in filter(None, (self.manual, self._own)):
            job.cancel(why)


class ControlLoop:
    """Call it under the monitor's lock."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.journal = Journal(monitor.settings().state_folder / "journal.jsonl")
        self._controls: dict[Key, Control] = {}
        self._jobs: deque[Job] = deque(maxlen=64)
        self._flag = monitor.folder.agent / "frozen"
        try:
            self._frozen = self._flag.exists()
        except OSError:
            self._frozen = False

    @property
    def frozen(self) -> bool:
        return self._frozen or self.monitor.settings().controller.frozen

    def of(self, engine: Engine) -> Control:
        if engine.key not in self._controls:
            self._controls[engine.key] = Control(Link(engine, self.monitor.settings, self.journal))
        control = self._controls[engine.key]
        if control.link.engine is not engine:
            control.cancel("the engine has changed")
            control.link.engine = engine
        return control

    def tick(self, now: float) -> None:
        controls = {engine.key: self.of(engine) for engine in self.monitor.engines}
        self._controls = controls
        for control in controls.values():
            control.tick(now, self.frozen)

    def close(self) -> None:
        """Automatic changes end now, rather than with their leases."""
        for control in self._controls.values():
            control.cancel("the agent is stopping")
            control.link.drop(control.link.of("automatic"), "lapsed", "the agent stopped")

    def submit(self, engine: Engine, request: Request) -> Job:
        control = self.of(engine)
        request.check(control.link)
        self._jobs.append(control.start(request))
        return self._jobs[-1]

    def job(self, id: str) -> Job:
        for job in self._jobs:
            if job.id == id:
                return job
        raise MoescopeError("the agent does not know this request, perhaps after a restart; see `rebalance --status`")

    def freeze(self, frozen: bool) -> None:
        """Changes that have passed their check stay in force. It outlasts a restart of the agent."""
        if not frozen and self.monitor.settings().controller.frozen:
            raise MoescopeError("the config has `controller.frozen`; change it there")
        if frozen != self._frozen:
            self._frozen = frozen
            for control in self._controls.values():
                control.link.note("freeze", "manual", "noted", f"automation {'frozen' if frozen else 'unfrozen'}")
        try:
            replace_file(self._flag, []) if frozen else self._flag.unlink(missing_ok=True)
        except OSError as error:
            raise MoescopeError(f"done, but only until the agent restarts: {error}") from None

    def describe(self, engine: Engine) -> dict[str, Any]:
        """JSON for the page and for `rebalance --status`."""
        control, now = self.of(engine), time.monotonic()
        link = control.link
        # Beside a rank that does not read orders, only its answer tells.
        theirs = {action for answer in link.answers if answer for action in answer.actions} if link.refusal("") else ()
        waiting = [change.text for change in link.changes if not change.confirmed]
        return {
            "frozen": self.frozen,
            "auto": allowed(link.settings()),
            "in_force": [
                {
                    "action": change.action,
                    "text": change.text,
                    "source": change.source,
                    "expires_in": max(0, round(change.expires - now)) if math.isfinite(change.expires) else None,
                }
                for change in link.changes
                if change.confirmed and engine.ranks
            ]
            + [{"action": name, "text": name, "source": "another pod", "expires_in": None} for name in sorted(theirs)],
            "pending": f"{' and '.join(waiting) or 'new settings'}, from the engine's next step"
            if link.pending
            else None,
            "recommendations": [
                self._recommendation(control, action, verdicts[0].condition)
                for action, verdicts in calls(engine).items()
            ],
            "journal": [
                {name: getattr(entry, name) for name in ("time", "action", "source", "outcome", "text")}
                for entry in self.journal.of(engine.labels)[:_SHOWN_ENTRIES]
            ],
            "refusals": {action: why for action in ACTIONS if (why := link.refusal(action))},
        }

    def _recommendation(self, control: Control, action: str, condition: str) -> dict[str, str]:
        link, automatic = control.link, control.automatic
        text, command = advice(action, link.engine, link.settings())
        if action in allowed(link.settings()):
            why = "automation is frozen" if self.frozen else automatic.held_back(action) or automatic.said.get(action)
            text += f" The controller has stopped: {why}." if why else " The controller is seeing to it."
        return {"action": action, "condition": condition, "text": text, "command": command}
