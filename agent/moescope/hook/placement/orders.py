"""One rank's end of the agent's placement orders: which one is in force, from which step, and what it reports."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d

from moescope.exchange.frames import BadFrame
from moescope.exchange.placement import PlacementOrder, order_path, read_order
from moescope.exchange.reports import BalancerReport
from moescope.hook.placement.agreement import Agreement
from moescope.hook.recording.recorder import Recorder
from moescope.routing.placement import Placement, fault_of

ELASTIC = "its ranks can come and go, as with elastic expert parallelism or fault tolerance"
PIPELINE = "each of its pipeline stages moves experts by itself"
_INCOMPLETE = "not every rank has the hook; install one release of moescope and set MOESCOPE_DIR on every node"

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 60.0  # torch logs a long trace whenever its store cannot be reached.
_MARGIN_POLLS = 4  # A step is proposed as far ahead as the engine came in so many polls, which lets every rank vote.
_TRIES = 5  # of one order, each with twice the margin

log = logging.getLogger("moescope")


def refuse(recorder: Recorder, why: str) -> None:
    recorder.reports.balancer = BalancerReport(refusal=why)


def shared_store() -> Any:
    return PrefixStore("moescope/placement", distributed_c10d._get_default_store())


class Orders:
    """Every rank has one. `step`, `moved` and `failed` are for the engine's thread, and none of them raises."""

    def __init__(self, recorder: Recorder, store: Any, placement: Placement, nodes: int, groups: int) -> None:
        self.in_force = PlacementOrder("")
        self._recorder = recorder
        self._shape = placement.slots.shape
        self._agreement = Agreement(store, recorder.identity.ranks)
        self._agreed: dict[str, Any] | None = None  # and not yet taken up
        self._reporting = threading.Lock()
        self._complete = False
        self._read = self._proposed = PlacementOrder("")
        self._recent_steps: deque[int] = deque(maxlen=_MARGIN_POLLS + 1)
        self._failed = ""  # the id of the last order that could not be followed
        self._closed = threading.Event()
        nodes = 1 if placement.devices % nodes else nodes  # as in the engines
        recorder.reports.balancer = BalancerReport(_INCOMPLETE, nodes, groups)
        self._thread = threading.Thread(target=self._run, name="moescope-placement", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # A thread that is inside torch when Python ends would abort the process.

    def step(self, *, busy: bool = False) -> PlacementOrder | None:
        """Call it at each step of the engine's balancer. Returns an order that comes into force, on every rank alike.

        One waits while the balancer is `busy`, which must be the same on every rank too.
        """
        try:
            self._agreed = self._agreement.step() or self._agreed
        except Exception as error:
            log.warning("moescope: cannot reach the other ranks to agree on a placement: %s", error)
        if busy or (agreed := self._agreed) is None:
            return None
        slots = None if agreed["slots"] is None else np.array(agreed["slots"])
        self._agreed, self.in_force = None, PlacementOrder(agreed["id"], agreed["source"], slots)
        self._report(order=agreed["id"], source=agreed["source"], moving=slots is not None, step=self._agreement.steps)
        return self.in_force

    def moved(self) -> None:
        """The experts are where the order has them, and the recorder knows it."""
        self._report(moving=False)

    def failed(self, error: Exception) -> None:
        """Hands back to the engine's own policy. It is for errors that follow from the order, and so hit every rank."""
        self._give_up(self.in_force.id, f"{type(error).__name__}: {error}")
        self.in_force = PlacementOrder(self.in_force.id)
        self._report(source="", moving=False)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_POLL_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            try:
                self._poll()
            except Exception as error:
                log.warning("moescope: cannot follow the agent's placement for now: %s", error)
                self._closed.wait(_RETRY_SECONDS)

    def _poll(self) -> None:
        agreement = self._agreement
        if not self._complete and agreement.complete:
            self._complete = True
            self._report(refusal="")
        self._recent_steps.append(agreement.steps)
        agreement.poll()
        if self._recorder.identity.rank == 0 and self._complete and not agreement.open:
            self._lead()

    def _lead(self) -> None:
        agreement = self._agreement
        if self._proposed.source and agreement.refused and agreement.refused % _TRIES == 0:
            self._give_up(self._proposed.id, "the ranks could not agree on a step")
        wanted = self._wanted()
        if (wanted.id, wanted.source) != (self._proposed.id, self._proposed.source) or agreement.refused:
            margin = (2 + self._recent_steps[-1] - self._recent_steps[0]) * 2 ** (agreement.refused % _TRIES)
            slots = None if wanted.slots is None else wanted.slots.tolist()
            agreement.propose({"id": wanted.id, "source": wanted.source, "slots": slots}, margin)
            self._proposed = wanted

    def _wanted(self) -> PlacementOrder:
        """The agent's order, or in place of one that has lapsed or failed, the engine's own policy."""
        try:
            self._read = read_order(order_path(self._recorder.folder, self._recorder.instance))
            self._report(problem="")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, BadFrame) as error:
            self._report(problem=str(error))
        order, experts = self._read, self._recorder.identity.model.experts
        is_new = order.id != self._failed and not (order.id == self._proposed.id and self._proposed.source)
        if is_new and order.slots is not None and (why := fault_of(order.slots, self._shape, experts)):
            self._give_up(order.id, why)
        return order if order.id != self._failed and time.monotonic() < order.until else PlacementOrder(order.id)

    def _give_up(self, id: str, why: str) -> None:
        log.warning("moescope: the engine's own policy places the experts, since %s", why)
        self._failed = id
        self._report(failed=id, error=why[:500])

    def _report(self, **fields: Any) -> None:
        reports = self._recorder.reports
        with self._reporting:
            assert reports.balancer is not None
            if (report := replace(reports.balancer, **fields)) != reports.balancer:
                reports.balancer = report
                self._recorder.publish_soon()
