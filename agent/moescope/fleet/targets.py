"""Which pods a `rebalance --all` is for, and in which order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from moescope.api.control import Request
from moescope.api.fleet import EngineCard, Survey
from moescope.errors import MoescopeError
from moescope.fleet.peer import Peer
from moescope.fleet.survey import name_of

_WAVE_GROWTH = 4  # Each wave has this many times the pods of the last, so 200 pods take five.
_NAMED = 3  # pods in one sentence

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Target:
    """One engine of the model, in one pod."""

    name: str
    peer: Peer
    card: EngineCard

    def call(self, method: str, route: str, kind: type[T], body: Any = None, **query: Any) -> T:
        return self.peer.call(method, route, kind, body, model=self.card.model, engine=self.card.engine, **query)


def targets_in(found: Survey, token: str, model: str | None, *, from_agent: bool) -> list[Target]:
    """Without `model`, that of the agent that was asked, or else the fleet's only one."""
    models = [{engine.model for engine in card.engines if engine.running} for card in found.cards.values()]
    choice = {model} if model else (from_agent and models and models[0]) or set().union(*models)
    if len(choice) > 1:
        raise MoescopeError(f"several models are running; name one of {sorted(choice)} with --model")
    targets = []
    for url, card in found.cards.items():
        engines = [engine for engine in card.engines if engine.model in choice]
        engines = [engine for engine in engines if engine.running] or engines[:1]
        for engine in engines:
            name = name_of(url, card) + f", {engine.engine}" * (len(engines) > 1)
            targets.append(Target(name, Peer(url, token), engine))
    if not targets:
        missed = f"; {listed(unreachable_in(found))}" if found.unreachable else ""
        raise MoescopeError(f"no agent that answers has seen {repr(model) if model else 'a running engine'}{missed}")
    return targets


def unreachable_in(found: Survey) -> dict[str, str]:
    return {name_of(url): why for url, why in found.unreachable.items()}


def steerable(targets: list[Target], request: Request) -> list[Target]:
    """The healthiest and busiest first, since it shows soonest what a change does. Refuses what some pod would."""
    able = [target for target in targets if not target.card.unsteerable]
    if not able:
        raise MoescopeError(f"no pod can be changed; {listed({each.name: each.card.unsteerable for each in targets})}")
    for action in () if request.dry_run else request.actions:
        if refusals := {each.name: each.card.refusals[action] for each in able if action in each.card.refusals}:
            raise MoescopeError(f"not every pod can set {action.replace('_', ' ')}; {listed(refusals)}")
    fitted = request.tau == "auto" or "bias" in request.actions
    if fitted and not request.force and len({target.card.routers for target in able}) > 1:
        raise MoescopeError(
            "the pods have different routers, and what is fitted on one does not fit another; "
            "wait for the rollout to end, or add --force"
        )
    return sorted(able, key=lambda target: (bool(target.card.conditions), -target.card.tokens_per_second))


def in_waves(targets: list[T]) -> Iterator[list[T]]:
    start, size = 0, 1
    while start < len(targets):
        yield targets[start : start + size]
        start, size = start + size, size * _WAVE_GROWTH


def listed(reasons: Mapping[str, str]) -> str:
    """The first few pods, each with its reason."""
    return named(f"{name}: {why}" for name, why in reasons.items())


def named(pods: Iterable[str]) -> str:
    names = list(pods)
    return "; ".join(names[:_NAMED]) + f"; and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def pods(count: int) -> str:
    return f"{count} pod{'s' * (count != 1)}"
