"""The agent's line to one engine's balancer: it writes the order, and reads what the ranks say that they follow."""

from __future__ import annotations

import math
import secrets
import time
from contextlib import suppress
from dataclasses import replace

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.placement import PlacementOrder, order_path, write_order
from moescope.exchange.rank import RankState
from moescope.exchange.reports import BalancerReport
from moescope.monitor.engine import Engine
from moescope.routing.steps import Array

_NO_BALANCER = "only vLLM and SGLang can move experts while they serve, and only if started with --enable-eplb"
_RENEWALS = 3  # within a lease, so that one that is late does no harm


class BalancerChannel:
    def __init__(self, engine: Engine, folder: Folder) -> None:
        self.order = PlacementOrder("")  # the last that this agent has sent
        self._folder = folder
        self._instance = ""  # of the rank 0 that it was for
        self.listen(engine)

    def listen(self, engine: Engine) -> None:
        """Takes note of what the running ranks have published."""
        self.ranks: list[RankState] = engine.ranks
        self.reports: list[BalancerReport] = [rank.reports.balancer for rank in self.ranks if rank.reports.balancer]
        if self._instance and self._instance not in (rank.instance for rank in self.ranks):
            if self._folder.has_ended(self._instance):
                with suppress(OSError):
                    order_path(self._folder, self._instance).unlink()
            self.order, self._instance = PlacementOrder(""), ""

    @property
    def refusal(self) -> str:
        """Why no order of this agent's would be followed, or else nothing."""
        if not self.ranks:
            return "the engine is not running"
        for part in ("placement", "live placement"):
            if why := next(filter(None, (rank.reports.unavailable.get(part) for rank in self.ranks)), ""):
                return f"the hook counts without {part}: {why}"
        if not self.reports:
            return _NO_BALANCER
        if why := next(filter(None, (report.refusal for report in self.reports)), ""):
            return why
        if self.ranks[0].identity.rank:
            return "rank 0 of this engine is not here; ask the agent beside it"
        if error := next(filter(None, (rank.reports.error for rank in self.ranks)), ""):
            return f"the hook has stopped recording ({error})"
        return ""

    @property
    def source(self) -> str:
        """Of the order that the ranks follow. It is empty while the engine's own policy places the experts."""
        return self.reports[0].source if self.reports else ""

    def send(self, source: str, slots: Array | None = None, lease: float = math.inf) -> PlacementOrder:
        if why := self.refusal:
            raise MoescopeError(f"cannot move the experts: {why}")
        self._write(PlacementOrder(secrets.token_hex(8), source, slots, time.monotonic() + lease))
        return self.order

    def release(self) -> bool:
        """Hands back to the engine's own policy. Returns whether there was anything to hand back."""
        held = bool(self.order.source or self.source) and any(rank.identity.rank == 0 for rank in self.ranks)
        if held:
            self._write(PlacementOrder(secrets.token_hex(8)))
        return held

    def renew(self, lease: float) -> None:
        if self.order.until - time.monotonic() < lease * (1 - 1 / _RENEWALS):
            self._write(replace(self.order, until=time.monotonic() + lease))

    def follows(self, order: PlacementOrder) -> bool:
        """Whether every rank here has carried the order out. Raises MoescopeError if one never will."""
        if order.id != self.order.id:
            raise MoescopeError("the engine has ended or restarted")
        for report in self.reports:
            if report.failed == order.id:
                raise MoescopeError(f"the engine's own policy places the experts, since {report.error}")
            if report.problem and report.order != order.id:
                raise MoescopeError(f"the engine ignores the agent's order: {report.problem}")
        return all((each.order, each.source, each.moving) == (order.id, order.source, False) for each in self.reports)

    def _write(self, order: PlacementOrder) -> None:
        try:
            write_order(order_path(self._folder, self.ranks[0].instance), order)
        except OSError as error:
            raise MoescopeError(f"the agent cannot write its order: {error}") from None
        self.order, self._instance = order, self.ranks[0].instance
