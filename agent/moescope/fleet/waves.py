"""Carries out a `rebalance --all`: one pod, then waves, each on trial until all have passed.

It runs on a thread of the agent that was asked, or of the command where that has no agent. It takes no step unless the
command has been heard from since the last one, and undoes everything when the command falls silent.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from moescope.api.control import JobStatus, Request
from moescope.api.fleet import Card, CommandStatus, Decision, Decisions, FleetRequest, TrialRequest, TrialStatus
from moescope.errors import MoescopeError
from moescope.fleet.peer import ask_each, ask_twice
from moescope.fleet.survey import survey
from moescope.fleet.targets import Target, in_waves, listed, named, pods, steerable, targets_in, unreachable_in

_POLL_SECONDS = 0.5  # An agent's state changes no more often.
_RENEWALS = 4  # per lease
_RETURN_SECONDS = 5.0  # A busy engine reports its old tuning again within two seconds; an idle one not before it steps.
_COMMAND_POLL_SECONDS = 0.1  # The command asks five times a second.
_IDLE = "idle; it takes this up before its next step"
_MISSED = "A missed pod of this model takes it from its peers, once it reaches them."

T = TypeVar("T")


class Waves:
    def __init__(
        self, order: FleetRequest, peers: Sequence[str], token: str, lease: float, own_url: str | None
    ) -> None:
        """Starts at once. Raises MoescopeError for an order that is wrong for any fleet."""
        order.check()
        self.id = secrets.token_hex(8)
        self._order, self._peers, self._token, self._lease, self._own_url = order, peers, token, lease, own_url
        self._state: Literal["running", "done", "pending", "failed"] = "running"
        self._error = self._cancelled = ""
        self._lines: list[str] = []
        self._figures: dict[str, dict[str, float]] = {}
        self._outcomes: dict[str, str] = {}
        self._complete = True  # every pod has all that was asked
        self._trials: dict[Target, tuple[TrialStatus, float]] = {}  # each with the time of its last renewal
        self._heard = time.monotonic()
        self._stamp = 0.0
        self._thread = threading.Thread(target=self._run, name="waves", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._state == "running"

    def progress(self) -> CommandStatus:
        """Asking shows that the command is still there."""
        self._heard = time.monotonic()
        return CommandStatus(self.id, self._state, self._error, list(self._lines), self._figures, dict(self._outcomes))

    def cancel(self, why: str, wait: float = 0) -> None:
        """Undoes everything, unless it has been kept already."""
        self._cancelled = self._cancelled or why
        self._thread.join(wait)

    def _run(self) -> None:
        try:
            self._carry_out()
            self._state = "done" if self._complete else "pending"
        except Exception as error:
            why = str(error) if isinstance(error, MoescopeError) else repr(error)
            self._error = f"{why}. {self._undo(why)}" if self._trials else why
            self._state = "failed"

    def _carry_out(self) -> None:
        order, request = self._order, self._order.request
        found = survey(self._peers, self._token, self._own_url)
        targets = targets_in(found, self._token, order.model, from_agent=self._own_url is not None)
        self._stamp = max((stamp for target in targets for stamp in target.card.decisions), default=0.0)
        self._lines.append(f"{targets[0].card.model} runs in {pods(len(targets))}.")
        missed = unreachable_in(found)
        if order.frozen is not None:
            reached = self._decide(targets, Decision(0, order.author, frozen=order.frozen))
            self._report("frozen" if order.frozen else "unfrozen", reached)
        if request and request.reset:
            reached = self._decide(targets, Decision(0, order.author, reset=True))
            self._report("reset", reached, self._still_pending(reached, order.wait_seconds))
        elif request:
            if missed and not (order.skip_unreachable or request.dry_run):
                raise MoescopeError(
                    f"{pods(len(missed))} cannot be reached, so no change was made; {listed(missed)}. "
                    "Add --skip-unreachable to go on without them"
                )
            self._change(targets, request)
        if request and request.dry_run:
            self._lines += [f"{pods(len(missed))} cannot be reached: {listed(missed)}."] * bool(missed)
        else:
            self._note_missed(missed)

    def _change(self, targets: list[Target], request: Request) -> None:
        able = steerable(targets, request)
        if others := {target.name: target.card.unsteerable for target in targets if target.card.unsteerable}:
            self._outcomes |= {name: f"left out: {why}" for name, why in others.items()}
            self._lines.append(f"Leaving out {pods(len(others))}: {listed(others)}.")
        waves = list(in_waves(able))
        self._lines.append(f"First {able[0].name}, in waves of {', '.join(str(len(wave)) for wave in waves)}.")
        if request.dry_run:
            self._predict(able[0], request)
            return
        order = TrialRequest(self.id, self._order.author, self._lease, self._order.wait_seconds, request.force, request)
        first = self._try_first(able[0], order)
        what = " and ".join(change.text for change in first.changes)
        order, tried = replace(order, request=None, changes=first.changes), {able[0].card.routers}
        for number, wave in enumerate(waves[1:], 2):
            self._try({target: replace(order, guarded=target.card.routers not in tried) for target in wave})
            tried |= {target.card.routers for target in wave}
            self._lines.append(f"Wave {number} of {len(waves)} has passed: {len(self._trials)} of {len(able)} pods.")
        self._await_command()
        self._renew(list(self._trials))
        idle = [target for target, (status, _) in self._trials.items() if status.state == "idle"]
        until = time.time() + request.ttl if request.ttl else None
        kept = Decision(0, order.author, changes=first.changes, routers=sorted(tried), until=until, trial=self.id)
        self._trials = {}  # From here on there is no way back.
        self._report("in force", self._decide(able, kept), idle, f": {what}")
        self._lines += [f"It lapses after {request.ttl:g} s."] if request.ttl else []

    def _try_first(self, target: Target, order: TrialRequest) -> TrialStatus:
        self._try({target: order})
        status, _ = self._trials[target]
        self._figures = status.figures
        if status.state == "idle" and not order.force and any(each.action != "paused" for each in status.changes):
            raise MoescopeError(f"{target.name} has had no traffic to try this on; try later, or add --force")
        self._lines.append(f"The first pod has passed{f', on {status.text}' if status.text else ''}.")
        return status

    def _try(self, wave: dict[Target, TrialRequest]) -> None:
        self._await_command()
        self._trials |= dict.fromkeys(wave, (TrialStatus("trying", "", {}, []), time.monotonic()))
        self._ask_trials(list(wave), lambda target: target.call("PUT", "fleet/trial", TrialStatus, wave[target]))
        while any(status.state == "trying" for status, _ in self._trials.values()):
            self._pause()

    def _await_command(self) -> None:
        since = time.monotonic()
        while self._heard < since or self._cancelled:
            self._pause(_COMMAND_POLL_SECONDS)

    def _pause(self, seconds: float = _POLL_SECONDS) -> None:
        """Then renews the leases that are due, and asks the pods that have yet to pass."""
        time.sleep(seconds)
        now = time.monotonic()
        if self._cancelled or now - self._heard > self._lease:
            raise MoescopeError(self._cancelled or "the command was not heard from any more")
        due = now - self._lease / _RENEWALS
        self._renew([each for each, (status, at) in self._trials.items() if status.state == "trying" or at < due])

    def _renew(self, targets: list[Target]) -> None:
        self._ask_trials(targets, lambda target: target.call("POST", f"fleet/trial/{self.id}", TrialStatus))

    def _ask_trials(self, targets: list[Target], ask: Callable[[Target], TrialStatus]) -> None:
        asked = time.monotonic()
        answers, failures = ask_twice(targets, ask)
        self._trials |= {target: (status, asked) for target, status in answers.items()}
        if failures := failures | {each: status.text for each, status in answers.items() if status.state == "failed"}:
            raise MoescopeError(listed(_by_name(failures)))

    def _undo(self, why: str) -> str:
        route = f"fleet/trial/{self.id}"
        undone, failures = ask_twice(self._trials, lambda target: target.call("DELETE", route, object, why=why))
        idle = self._still_pending(list(undone), _RETURN_SECONDS)
        self._outcomes |= {target.name: "undone" + f", but {_IDLE}" * (target in idle) for target in undone}
        self._outcomes |= {target.name: f"lapses by itself: {failure}" for target, failure in failures.items()}
        if not failures:
            return f"It was undone in {pods(len(undone))}, and no other was touched"
        return (
            f"It was undone in {pods(len(undone))}, and lapses by itself within {self._lease:g} s "
            f"in {named(_by_name(failures))}"
        )

    def _decide(self, targets: list[Target], decision: Decision) -> list[Target]:
        """Tells the targets, and returns those that have heard."""
        self._stamp = max(time.time(), self._stamp + 1)  # Another pod's clock may be ahead.
        decided = [replace(decision, stamp=self._stamp)]

        def tell(target: Target) -> object:
            return target.call("POST", "fleet/decisions", object, Decisions(time.time(), decided))

        heard, failures = ask_twice(targets, tell)
        self._note_missed(_by_name(failures))
        return list(heard)

    def _still_pending(self, targets: list[Target], seconds: float) -> list[Target]:
        """Waits for the engines to take up what their agents want, and returns those that have not."""
        deadline = time.monotonic() + seconds
        while True:
            pending, _ = ask_each(targets, _is_pending)
            targets = [target for target in targets if pending.get(target, True)]
            if not targets or time.monotonic() > deadline:
                return targets
            time.sleep(_POLL_SECONDS)

    def _predict(self, target: Target, request: Request) -> None:
        job = target.call("POST", "control/actions", JobStatus, request)
        deadline = time.monotonic() + self._order.wait_seconds
        while job.state not in ("done", "failed") and time.monotonic() < deadline:
            self._pause()
            job = target.call("GET", f"control/actions/{job.id}", JobStatus)
        if job.state != "done":
            raise MoescopeError(f"{target.name}: {job.error or 'it has had too little traffic for a dry run'}")
        self._lines += job.lines
        self._figures = job.figures

    def _report(self, outcome: str, reached: list[Target], idle: Sequence[Target] = (), what: str = "") -> None:
        self._outcomes |= {target.name: _IDLE if target in idle else outcome for target in reached}
        self._lines.append(f"{outcome.capitalize()} in {pods(len(set(reached) - set(idle)))}{what}.")
        if idle:
            self._complete = False
            names = named(target.name for target in idle)
            self._lines.append(f"Pending in {pods(len(idle))}, until the next step of each: {names}.")

    def _note_missed(self, reasons: dict[str, str]) -> None:
        if reasons:
            self._complete = False
            self._outcomes |= {name: f"missed: {why}" for name, why in reasons.items()}
            self._lines.append(f"Missed {pods(len(reasons))}: {listed(reasons)}. {_MISSED}")


def _is_pending(target: Target) -> bool:
    engines = target.peer.call("GET", "fleet/card", Card).engines
    return any(each.pending for each in engines if (each.model, each.engine) == (target.card.model, target.card.engine))


def _by_name(reasons: dict[Target, str]) -> dict[str, str]:
    return {target.name: why for target, why in reasons.items()}
