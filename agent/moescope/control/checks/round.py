"""One round of checks: each replica by itself, and a second time unless it is as the reference."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

from moescope.api.check import FAILING, CheckReport
from moescope.control.checks.engine_api import KEY_REMEDY, EngineApi
from moescope.control.checks.problems import mendable
from moescope.control.checks.replica import Replica
from moescope.exchange.folder import Folder
from moescope.formats.check import read_check
from moescope.formats.recording import blaming, read_text
from moescope.health.checks.references import References
from moescope.routing.check import Check
from moescope.routing.check_input import CheckInput
from moescope.routing.model import Model
from moescope.settings.check import CheckSettings

_REFERENCE_REMEDY = "Replace the file that `check.reference` names, or remove that setting."
_ELSEWHERE = "Its ranks are in another pod, so neither its routers nor any steering there were seen."


@dataclass(frozen=True)
class Outcome:
    checks: dict[int, Check]  # by replica
    reports: dict[int, CheckReport]
    references: References


@dataclass(frozen=True)
class Round:
    """All that it needs, so that it can run while the agent goes on."""

    replicas: list[Replica]
    model: Model
    tuning: str  # the digest of the steering in force, if any
    references: References
    before: dict[int, CheckReport]  # of the last round without steering
    settings: CheckSettings
    folder: Folder

    def run(self) -> Outcome:
        """Raises MoescopeError if a replica could not be checked."""
        references, checks, reports = self.references, {}, {}
        if self.settings.reference:
            with mendable(_REFERENCE_REMEDY):
                references = replace(references, plain=read_check(self.settings.reference), pinned=True, doubted=False)
        firsts = [(replica, self._check(replica)) for replica in self.replicas]
        # Where there is no reference yet, the first to be judged becomes it. That must not be a damaged replica.
        for replica, check in sorted(firsts, key=lambda pair: (not pair[0].ranks, _loss(pair[1]))):
            number = replica.facts.replica
            before = self.before.get(number)
            with mendable(_REFERENCE_REMEDY):
                report = references.judge(check, self.tuning, before)
            if report.verdict != "same":
                check, report = references.confirm((check, self._check(replica)), self.tuning, before)
            if replica.ranks:
                references = references.after(check, self.tuning, report)
            elif report.verdict in FAILING and report is not before:
                report = replace(report, summary=f"{report.summary} {_ELSEWHERE}")
            checks[number], reports[number] = check, replace(report, replica=number)
        return Outcome(checks, reports, references)

    def _check(self, replica: Replica) -> Check:
        assert replica.facts.api
        kind = replica.engine.kind
        api = EngineApi(kind, replica.facts.api, self._key(kind), self.settings.timeout_seconds)
        api.require_awake()
        return replica.check(api, CheckInput.of(api.encode), self.model, self.folder)

    def _key(self, kind: str) -> str | None:
        if self.settings.api_key:
            return self.settings.api_key.get_secret_value()
        if path := self.settings.api_key_file:
            with mendable(KEY_REMEDY), blaming(path):
                return read_text(path)
        return os.environ.get("VLLM_API_KEY") if kind == "vllm" else None


def _loss(check: Check) -> float:
    return check.text_loss if check.text_loss is not None and math.isfinite(check.text_loss) else math.inf
