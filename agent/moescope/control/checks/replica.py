"""Runs one check on one replica, and puts together what its ranks saw. It blocks, so it has a thread of its own."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from moescope.control.checks.engine_api import EngineApi
from moescope.errors import MoescopeError
from moescope.exchange.checks import new_check_id, read_sketches
from moescope.exchange.folder import Folder
from moescope.exchange.rank import Identity, RankState
from moescope.exchange.reports import Checkable
from moescope.routing.check import Check, Sketches
from moescope.routing.check_input import CheckInput
from moescope.routing.model import Model

# Ranks publish at once, and again after a second if the device had not finished. What is missing then was not kept.
_PUBLISHING_SECONDS = 2.5
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Replica:
    """The ranks that one request passes through."""

    facts: Checkable
    engine: Identity  # of any of the engine's ranks
    ranks: list[RankState]  # none if they all publish to other agents

    def check(self, api: EngineApi, given: CheckInput, model: Model, folder: Folder) -> Check:
        id, tokens = new_check_id(), len(given.prompt)
        answer = api.complete(id, given, self.facts)
        if self.ranks:
            sketches = self._await(folder, id, model, tokens)
        else:
            sketches = Sketches.blank(len(model.layers), tokens, model.top_k)
        loss = None if answer.loss is None else np.array(answer.loss, np.float32)
        noise, engine = np.zeros(len(model.layers), np.float32), f"{self.engine.kind} {self.engine.version}"
        facts = engine, self.facts.precision, self.facts.speculative
        return Check(model, given, sketches, noise, loss, answer.generated, *facts)

    def _await(self, folder: Folder, id: str, model: Model, tokens: int) -> Sketches:
        deadline = time.monotonic() + _PUBLISHING_SECONDS
        while (sketches := self._gather(folder, id, model, tokens)) is None or not sketches.seen.all():
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        if sketches is None:
            raise MoescopeError("the server answered the check, but no rank here saw its tokens")
        return sketches

    def _gather(self, folder: Folder, id: str, model: Model, tokens: int) -> Sketches | None:
        """Stages hold different layers, and shards different tokens. None if no rank has seen the check."""
        whole = None
        for rank in self.ranks:
            own = rank.identity.model
            if own.top_k == model.top_k and (part := read_sketches(folder, rank.instance, id, own)):
                whole = whole or Sketches.blank(len(model.layers), tokens, model.top_k)
                seen = part.seen[:, :tokens].nonzero()
                at = np.searchsorted(model.layers, own.layers)[seen[0]], seen[1]
                whole.seen[at], whole.logits[at], whole.ids[at] = True, part.logits[seen], part.ids[seen]
        return whole
