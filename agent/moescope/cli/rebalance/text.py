"""What `rebalance` reads from its options, and the tables that it prints."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping

from moescope.api.control import Author, ControlStatus
from moescope.errors import MoescopeError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SIGNALS = {
    "elbi": ("ELBI", ".3f"),
    "entropy": ("Router entropy, nats", ".3f"),
    "moved": ("Routing weight moved", ".1%"),
    "budget": ("Budget for an automatic bias", ".1%"),
    "cache_miss": ("Cache misses", ".1%"),
    "dropped": ("Routes dropped", ".1%"),
    "loss": ("Loss on the check, nats", ".3f"),
    "perplexity": ("Perplexity", ".4f"),
    "cost": ("Change in perplexity", "+.2%"),
    "error": ("Its standard error", ".2%"),
    "divergence": ("Divergence of outputs, nats", ".5f"),
    "changed": ("Top token changed", ".1%"),
    "tokens": ("Tokens", ",.0f"),
}


def parse_duration(text: str | None) -> float | None:
    """Seconds, from "90", "90s", "10m" or "1h30m"."""
    if text is None:
        return None
    part = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)([smhd]|$)"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text):
        raise MoescopeError(f"--ttl must be a duration from 1s to 30d, such as 90s, 10m or 1h30m, not {text!r}")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


def parse_layers(text: str | None) -> list[int] | None:
    """The numbers in "3,10-12"."""
    if text is None:
        return None
    layers: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r" *([0-9]{1,3})(?:-([0-9]{1,3}))? *", part)
        if not found or not (run := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise MoescopeError(f"--layers must list layer numbers and ranges, such as 3,10-12, not {text!r}")
        layers.update(run)
    return sorted(layers)


def figures_table(columns: Mapping[str, Mapping[str, float | None]]) -> Iterator[str]:
    """One row for each signal that some column knows."""
    if columns:
        yield f"{'':30}" + "".join(f"{name:>12}" for name in columns)
    for signal, (title, form) in _SIGNALS.items():
        values = [column.get(signal) for column in columns.values()]
        if any(value is not None for value in values):
            yield f"{title:30}" + "".join(f"{'-' if value is None else format(value, form):>12}" for value in values)


def status_lines(status: ControlStatus) -> Iterator[str]:
    if not status.engines:
        yield "No engine has published yet." + " Automation is frozen." * status.frozen
    for engine in status.engines:
        yield f"{engine.model} on {engine.engine}"
        yield f"  Automatic: {'none (frozen)' if engine.frozen else ', '.join(engine.auto)}"
        for change in engine.in_force:
            left = "" if change.expires_in is None else f", {change.expires_in} s left"
            yield f"  In force: {change.text} ({change.source}{left})"
        if engine.pending:
            yield f"  Pending: {engine.pending}"
        elif not engine.in_force:
            yield "  In force: nothing; all is neutral"
        for advice in engine.recommendations:
            yield f"  Recommended for {advice.condition}: {advice.text}"
            if advice.command:
                yield f"    {advice.command}"
        for why in dict.fromkeys(engine.refusals.values()):
            yield f"  No {', '.join(name for name, own in engine.refusals.items() if own == why)}: {why}"
        for entry in reversed(engine.journal[:10]):
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
            author = f" ({Author(entry.by, entry.reason)})" if entry.by or entry.reason else ""
            yield f"  {when}  {entry.source:9}  {entry.outcome.replace('_', ' '):11}  {entry.text}{author}"
