"""What the controller recommends. It costs the engine nothing, so it is always there."""

from collections.abc import Iterator

from moescope.api.control import Request
from moescope.health.verdict import Verdict
from moescope.monitor.engine import Engine
from moescope.settings.agent import Settings
from moescope_rebalance import REMEDIES
from moescope_rebalance.cache import CacheChoice, choose_size

_LOAD_CONDITIONS = ("hot_expert", "expert_imbalance", "dead_experts", "device_imbalance", "overflow")


def needed_actions(engine: Engine) -> dict[str, list[Verdict]]:
    """The verdicts that are bad enough to act on, by the action that cures them."""
    needed: dict[str, list[Verdict]] = {}
    for verdict in () if engine.stale else engine.health.verdicts:
        if verdict.actionable and verdict.condition in REMEDIES:
            needed.setdefault(REMEDIES[verdict.condition], []).append(verdict)
    return needed


def cache_choice(engine: Engine, settings: Settings) -> CacheChoice | None:
    """The smallest cache at which its condition resolves."""
    cache, target = engine.latest.reports.cache, settings.conditions.cache_misses * (1 - settings.conditions.hysteresis)
    if cache is None:
        return None
    room = {"maximum": cache.maximum, "slot_bytes": cache.slot_bytes, "free_bytes": cache.free_bytes}
    return choose_size(engine.miss_ratios, target, size=cache.size, **room)


def advice(action: str, engine: Engine, settings: Settings) -> tuple[str, str]:
    """A sentence, and the command to run next."""
    reports = engine.latest.reports
    if action == "cache_size" and reports.cache and (choice := cache_choice(engine, settings)):
        if reports.cache.flag:
            more = (choice.needed - reports.cache.size) * reports.cache.slot_bytes / (1 << 30)
            text = f"About {choice.needed} resident experts a layer would meet the target, in {more:.2f} GiB more."
            return f"{text} Restart the engine with `{reports.cache.flag} {choice.needed}`.", ""
        text = f"A cache of {choice.size} experts a layer would miss {choice.miss_ratio:.1%} of routes."
        if choice.limit:
            text += f" It needs {choice.needed}, which its {choice.limit} does not allow."
        return text, f"rebalance --cache-size {choice.size}" if choice.size > reports.cache.size else ""
    if action == "capacity_factor" and reports.capacity_factor is not None:
        command = f"rebalance --capacity-factor {reports.capacity_factor * settings.controller.capacity_step:.3g}"
        return "More capacity would drop fewer routes, and take more memory and time.", command
    plan = "rebalance plan --apply" if reports.balancer and not reports.balancer.refusal else "rebalance plan"
    return {
        "tau": ("A temperature can restore the baseline's entropy.", "rebalance --tau auto --dry-run"),
        "bias": ("A selection bias can even out the experts, at a cost in quality.", "rebalance --bias 0.2 --dry-run"),
        "placement": ("A new placement can even out the GPUs, and changes no output.", plan),
    }.get(action, ("The engine does not say what its limit is.", ""))


def cautions(request: Request, engine: Engine) -> Iterator[str]:
    """For a person who may have picked the wrong action, or not know its cost."""
    held = [verdict.condition for verdict in engine.health.verdicts]
    load = [condition for condition in held if condition in _LOAD_CONDITIONS]
    instead = "`rebalance plan` evens out GPUs at no cost in quality, and `--bias` evens out experts at some."
    if request.tau not in (None, 1) and load:
        yield f"The complaint is load ({', '.join(load)}), which temperature cannot cure. {instead}"
    elif request.tau not in (None, 1) and "entropy_shift" not in held:
        yield f"Temperature moves entropy, and cannot balance load. {instead}"
    if "bias" in request.actions:
        yield "A bias costs quality, most of all on memorised text; `rebalance evaluate` measures how much."
