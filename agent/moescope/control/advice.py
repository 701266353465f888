"""What the controller recommends. It costs the engine nothing, so it is always there."""

from __future__ import annotations

from moescope.health.verdict import Verdict
from moescope.monitor.engine import Engine
from moescope.routing.cache import CacheStatus
from moescope.settings.agent import Settings
from moescope_rebalance.cache import CacheChoice, choose_size
from moescope_rebalance.controller import REMEDIES


def calls(engine: Engine) -> dict[str, list[Verdict]]:
    """The verdicts that call the controller, by the action that cures them."""
    called: dict[str, list[Verdict]] = {}
    for verdict in () if engine.stale else engine.health.verdicts:
        if verdict.actionable and verdict.condition in REMEDIES:
            called.setdefault(REMEDIES[verdict.condition], []).append(verdict)
    return called


def cache_choice(engine: Engine, settings: Settings) -> tuple[CacheStatus, CacheChoice] | None:
    """The cache, and the smallest size at which its condition resolves."""
    if (cache := CacheStatus.of(engine.latest.reports.get("cache"))) is None:
        return None
    target = settings.conditions.cache_misses * (1 - settings.conditions.hysteresis)
    choice = choose_size(engine.misses.ratios(), target, **vars(cache))
    return (cache, choice) if choice else None


def advice(action: str, engine: Engine, settings: Settings) -> tuple[str, str]:
    """A sentence, and the command to run next."""
    if action == "cache_size" and (found := cache_choice(engine, settings)):
        cache, choice = found
        text = f"A cache of {choice.size} experts a layer would miss {choice.miss_ratio:.1%} of routes."
        if choice.limit:
            text += f" It needs {choice.needed}, which its {choice.limit} does not allow."
        return text, f"rebalance --cache-size {choice.size}" if choice.size > cache.size else ""
    if action == "capacity_factor" and isinstance(factor := engine.latest.reports.get(action), int | float):
        command = f"rebalance --capacity-factor {factor * settings.controller.capacity_step:.3g}"
        return "More capacity would drop fewer routes, and take more memory and time.", command
    return {
        "tau": ("A temperature can restore the baseline's entropy.", "rebalance --tau auto --dry-run"),
        "bias": ("A selection bias can even out the experts, at a cost in quality.", "rebalance --bias 0.2 --dry-run"),
        "placement": ("A new placement can even out the GPUs, and changes no output.", "rebalance plan"),
    }.get(action, ("The engine does not say what its limit is.", ""))
