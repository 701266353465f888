"""Draws the agent's status for a terminal."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from moescope.api.state import STATES, State
from moescope.api.status import EngineStatus, Heatmap, RecentTrends, Status
from moescope.cli.status.check import check_lines
from moescope.errors import printable

_TONES = {"info": "blue", "warning": "yellow", "critical": "bold red"}
_BARS = "▁▂▃▄▅▆▇█"
# From an eighth of an even share to eight times it. The glyphs carry the same scale where there is no colour.
_SHADES = (("·", 18), ("░", 25), ("░", 31), ("▒", 108), ("▓", 221), ("█", 208), ("█", 160))
_TRENDS = {  # the title, the format, and the least range that the bars span
    "elbi": ("ELBI", ".3f", 0.2),
    "router_entropy": ("Router entropy, nats", ".3f", 0.3),
    "overflow": ("Overflow", ".1%", 0.05),
    "unique_per_step": ("Unique experts a step", ".1f", 4.0),
}
_COLUMNS = {"elbi": ("ELBI", ".2f"), "router_entropy": ("entropy", ".2f"), "overflow": ("overflow", ".1%")}
_COLUMN_WIDTH = 9
_OTHER_LINES = 20  # that an engine takes beside its heatmap


class EngineView(NamedTuple):
    engine: EngineStatus
    heatmap: Heatmap
    history: RecentTrends


def render(status: Status, views: list[EngineView], width: int, height: int | None) -> RenderableType:
    """With a `height`, the heatmap is squeezed so that the rest stays on the screen."""
    parts: list[RenderableType] = [_line(problem, "yellow") for problem in status.problems]
    parts += [_line(note, "blue") for note in status.notes]
    if not views:
        parts.append(_line(f"No such engine has published to {status.dir}; `moescope doctor` finds out why."))
    if len(views) > 1:
        parts += [_line(f"All engines: {_title(status.status)}.", _tone(status.status)), ""]
    for view in views:
        rows = height and max(4, (height - len(status.gpus)) // len(views) - _OTHER_LINES)
        parts += [*_summary(status, view.engine), "", *_trends(view), "", *_heatmap(view, width, rows), ""]
    return Group(*parts, _gpus(status))


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def _summary(status: Status, engine: EngineStatus) -> Iterator[Text]:
    source = "replay of a recorded trace" if engine.kind == "replay" else f"{engine.engine} {engine.version}"
    yield _line(f"{engine.model} ({source.strip()})", "bold")
    health, control = engine.health, engine.control
    yield _line(f"{_title(engine.status)}. {engine.status_text}", _tone(engine.status))
    yield _line(
        f"{len(engine.layers)} layers x {engine.experts} experts, top-{engine.top_k}; "
        f"{engine.window_tokens:,.0f} tokens in the last {status.window_seconds:g} s; "
        f"baseline {health.baseline.state}{'; partial view' * engine.partial}"
    )
    for phase, rate in engine.tokens_per_second.items():
        if rate:
            yield _line(
                f"{phase}: {rate:,.0f} tokens/s, step P95 {_number(engine.step_p95_seconds[phase], '.3f', ' s')}"
            )
    if engine.stale:
        yield _line(f"Nothing heard for {engine.age_seconds:.0f} s.", "yellow")
    for rank in engine.ranks:
        if rank.note:
            yield _line(rank.note, "blue")
        if rank.error:
            yield _line(f"Rank {rank.rank} has stopped recording: {rank.error}", "yellow")
        if rank.unseen:
            yield _line(f"Layers {list(rank.unseen.layers)} are not seen. {rank.unseen.remedy}", "yellow")
    yield from (_line(note, "blue") for note in engine.hook_notes)
    for verdict in health.verdicts:
        since = time.strftime(" since %Y-%m-%d %H:%M:%S", time.localtime(verdict.since)) if verdict.since else ""
        text = f"{verdict.severity} {verdict.condition}{since}: {verdict.summary} {verdict.advice}"
        yield _line(text, _TONES[verdict.severity])
    if engine.check and not engine.stale:
        yield from (_line(*line) for line in check_lines(engine.check))
    yield from (_line(note, "blue") for note in health.baseline.notes)
    yield from (_line(f"In force ({change.source}): {change.text}", "blue") for change in control.in_force)
    yield from (_line(f"Recommended: {advice.text}", "yellow") for advice in control.recommendations)


def _title(state: State) -> str:
    return state.replace("_", " ").capitalize()


def _tone(state: State) -> str:
    return "green" if state == "healthy" else _TONES.get(STATES[state].severity or "", "")


def _trends(view: EngineView) -> Iterator[Text]:
    for name, (title, form, least) in _TRENDS.items():
        values = view.history.trends[name][-45:]
        known = [value for value in values if value is not None] or [0]
        span = max(least, max(known) - min(known))
        low = (max(known) + min(known) - span) / 2
        bars = "".join(" " if value is None else _BARS[round((value - low) / span * 7)] for value in values)
        title += f", {view.engine.overflow_kind}" * (name == "overflow")
        yield Text.assemble(f"{title:<23}{_number(view.engine.mean[name], form):>7}  ", (bars, "blue"))


def _heatmap(view: EngineView, width: int, most_rows: int | None) -> Iterator[Text]:
    """Where experts or layers share a cell, it shows the hottest of them, and the figures of the least even layer."""
    layers, counts, experts = view.heatmap.layers, view.heatmap.counts, view.engine.experts
    room = max(8, width - 8 - _COLUMN_WIDTH * len(_COLUMNS))
    across, down = -(-experts // room), -(-len(layers) // (most_rows or len(layers)))
    repeat = 2 if 2 * experts <= room else 1
    cells = -(-experts // across) * repeat
    headings = "".join(f"{title:>{_COLUMN_WIDTH}}" for title, _ in _COLUMNS.values())
    yield Text(f"{'layer':>7} {f'experts 0-{experts - 1}'[:cells]:<{cells}}{headings}", "dim")
    by_layer = view.engine.by_layer
    for first in range(0, len(layers), down):
        rows = range(first, min(first + down, len(layers)))
        evens = [(counts[row], max(sum(counts[row]), 1) / experts) for row in rows]
        loads = [max(max(row[at : at + across]) / even for row, even in evens) for at in range(0, experts, across)]
        line = Text(f"{'-'.join(str(layers[row]) for row in sorted({rows[0], rows[-1]})):>7} ", no_wrap=True)
        for (glyph, colour), run in groupby(map(_shade, loads)):
            line.append(glyph * repeat * len(list(run)), f"color({colour})")
        worst = min(rows, key=lambda row: math.inf if (elbi := by_layer["elbi"][row]) is None else elbi)
        figures = (f"{_number(by_layer[name][worst], form):>{_COLUMN_WIDTH}}" for name, (_, form) in _COLUMNS.items())
        yield line.append("".join(figures))


def _shade(load: float) -> tuple[str, int]:
    return _SHADES[max(0, min(6, round(math.log2(load)) + 3))] if load else (" ", 0)


def _gpus(status: Status) -> RenderableType:
    if not status.gpus:
        return _line(f"GPUs: {status.gpu_problem or 'none found'}", "dim")
    table = Table("GPU", "State", "Busy", "Memory", "Power", "Temp.", "PCIe", "NVLink", box=None, header_style="dim")
    for gpu in status.gpus:
        memory = gpu.memory_used / gpu.memory_total if gpu.memory_used is not None and gpu.memory_total else None
        table.add_row(
            _line(f"{gpu.index}: {gpu.name or gpu.uuid}"),
            _line("down", "red") if gpu.up is False else ", ".join(gpu.throttled or ()) or "up" * bool(gpu.up),
            _number(gpu.utilisation, ".0%"),
            _number(memory, ".0%"),
            _number(gpu.power, ".0f", " W"),
            _number(gpu.temperature, ".0f", " C"),
            _number(gpu.pcie, ".0%"),
            _number(gpu.nvlink, ".0%"),
        )
    return table
