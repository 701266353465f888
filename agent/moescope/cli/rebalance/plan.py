"""`rebalance plan`."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.cli.paths import would_overwrite
from moescope.errors import MoescopeError, printable

if TYPE_CHECKING:
    from moescope.formats.plans import Layout
    from moescope.routing.steps import Array
    from moescope_rebalance.placement import Plan

Format = Literal["sglang", "vllm", "trtllm"]

_BY_SUFFIX: dict[str, Format] = {".json": "sglang", ".npz": "vllm", ".yaml": "trtllm", ".yml": "trtllm"}


@dataclass(frozen=True)
class _Load:
    layers: tuple[int, ...]
    counts: Array  # [L, E]
    depth: int = 0  # all the model's layers, where the source tells of dense ones at the end
    running: Layout | None = None
    notes: tuple[str, ...] = ()


def command(
    loads: Annotated[Path | None, typer.Argument(help="A trace or a load file. By default, the live agent.")] = None,
    devices: Annotated[int | None, typer.Option(help="GPUs that share the experts. By default, as now.")] = None,
    slots: Annotated[int | None, typer.Option(help="Slots a layer, over all GPUs. Spare ones hold replicas.")] = None,
    nodes: Annotated[int, typer.Option(help="Machines. With --groups, each group stays on one.")] = 1,
    groups: Annotated[int, typer.Option(help="The router's groups of experts: n_group in its config.")] = 1,
    current: Annotated[Path | None, typer.Option(help="The plan in use, to move as little as possible.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Balance as well as possible, whatever moves.")] = False,
    format: Annotated[Format | None, typer.Option(help="By default, from the suffix of --out.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The plan file to write.")] = None,
    dense_layers: Annotated[int, typer.Option(help="Leading dense layers that the load leaves out.")] = 0,
    model_layers: Annotated[int | None, typer.Option(help="For SGLang: all layers, if the last is dense.")] = None,
    prometheus: Annotated[str | None, typer.Option(metavar="URL", help="Read a whole deployment's load here.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Select series in Prometheus.")] = None,
    over: Annotated[
        str | None, typer.Option(help="From the agent: window (default) or total. From Prometheus: a duration (1h).")
    ] = None,
    allow_partial: Annotated[bool, typer.Option("--allow-partial", help="Go on if Prometheus lacks data.")] = False,
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Plan which GPU holds which expert. It changes no output and nothing that runs: the engine loads the file."""
    from moescope.formats.plans import Layout, read_plan, write_plan
    from moescope.routing.model import MAX_LAYERS
    from moescope_rebalance.placement import plan

    if sum(source is not None for source in (loads, prometheus, dir or url)) > 1:
        raise MoescopeError("give one source of load: a file, --prometheus, or the agent's --dir or --url")
    if (label and prometheus is None) or (over and loads):
        raise MoescopeError("--label needs --prometheus, and --over does not apply to a file")
    if out and (format := format or _BY_SUFFIX.get(out.suffix.lower())) is None:
        raise MoescopeError("give --format sglang, vllm or trtllm, or end --out in .json, .npz or .yaml")
    if would_overwrite(out, loads):
        raise MoescopeError("--out would overwrite the load; name another file")
    if loads:
        load = _from_file(loads)
    elif prometheus is not None:
        load = _from_prometheus(prometheus, over or "1h", label or [], allow_partial, model=model, engine=engine)
    else:
        load = _from_agent(Client.find(dir, url, model, engine), over or "window")
    room = MAX_LAYERS - max(load.depth - 1, load.layers[-1])
    if not 0 <= dense_layers < room:
        raise MoescopeError(f"--dense-layers must be from 0 to {room - 1}, not {dense_layers}")
    layers, experts = tuple(layer + dense_layers for layer in load.layers), load.counts.shape[1]

    old = read_plan(current) if current else load.running
    if devices is None and (devices := old.devices if old else None) is None:
        raise MoescopeError("give --devices: the number of GPUs that share the experts")
    if old and not current and old.devices != devices:
        old = None  # A plan for other hardware than the engine has now.
    before = old.placement(layers, devices) if old else None
    result = plan(load.counts, devices, slots, nodes=nodes, groups=groups, current=before, fresh=fresh)
    slots = result.placement.slots.shape[1]

    # Layers without load keep their rows, since an engine refuses a plan that lacks one.
    kept = {layer: row for layer, row in old.rows.items() if len(row) == slots} if old else {}
    rows = kept | dict(zip(layers, result.placement.slots, strict=True))
    least = max(rows) + 1
    if model_layers is not None and not least <= model_layers <= MAX_LAYERS:
        raise MoescopeError(f"--model-layers must be from {least} to {MAX_LAYERS}, not {model_layers}")
    if out and format:
        depth = model_layers or max(least, load.depth + dense_layers)
        write_plan(out, format, Layout(rows, devices), experts, depth)

    notes = list(load.notes)
    if groups % nodes:
        notes.append("--groups is no multiple of --nodes, so any expert can go to any node, as in the engines.")
    if out and format == "sglang" and out.suffix != ".json":
        notes.append("SGLang reads this file only if its name ends in .json.")
    if as_json:
        shape = {"layers": layers, "experts": experts, "devices": devices, "slots": slots}
        figures = ("before", "after", "gain", "saving", "moves", "moved", "worthwhile", "objection")
        typer.echo(json.dumps(shape | {name: getattr(result, name) for name in figures} | {"notes": notes}))
        return
    lines = [
        f"{len(layers)} layers of {experts} experts, {load.counts.sum():,.0f} routes; {slots} slots on {devices} GPUs",
        *_figures(result, "the current placement" if old else "the engines' default order"),
        *notes,
        f"Wrote {out}. {_how_to_load(format, out, slots - experts)}" if out else "Nothing was written: give --out.",
    ]
    typer.echo("\n".join(map(printable, lines)))


def _figures(result: Plan, compared: str) -> list[str]:
    return [
        f"Balancedness  {result.before:.3f} -> {result.after:.3f}, against {compared}",
        f"Gain          {abs(result.saving):.1%} {'more' if result.saving < 0 else 'less'} load on the busiest GPUs",
        f"Copies        {result.moves:,} experts, {result.moved:.1%} of the slots",
        f"Not worth it: {result.objection}." if result.objection else "Worth applying.",
    ]


def _how_to_load(format: Format | None, out: Path, spare: int) -> str:
    if format == "sglang":
        return f"SGLang: --init-expert-location {shlex.quote(str(out))} --ep-num-redundant-experts {spare}"
    if format == "vllm":
        config = shlex.quote(json.dumps({"initial_placement": str(out), "rebalance": False}))
        return f"vLLM, for the models that accept it: --enable-expert-parallel --enable-eplb --eplb-config {config}"
    return "TensorRT-LLM: give its path as moe_config.load_balancer."


def _from_file(path: Path) -> _Load:
    from moescope.formats import open_routing

    recording = open_routing(path)
    return _Load(recording.model.layers, recording.tally().counts, recording.depth)


def _from_prometheus(url: str, over: str, pairs: list[str], allow_partial: bool, **named: str | None) -> _Load:
    from moescope.cli.rebalance.prometheus import prometheus_load

    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise MoescopeError(f"--label takes NAME=VALUE, not {wrong[0]!r}")
    labels = {name: value for name, value in named.items() if value}
    for name, value in (pair.split("=", 1) for pair in pairs):
        if labels.setdefault(name, value) != value:
            raise MoescopeError(f"the label {name!r} has two different values; give one")
    layers, counts, notes = prometheus_load(url, over, labels, allow_partial)
    return _Load(layers, counts, notes=tuple(notes))


def _from_agent(client: Client, over: str) -> _Load:
    from moescope.api.status import PlacementStatus
    from moescope.formats import read_load_document
    from moescope.formats.plans import Layout

    if over not in ("window", "total"):
        raise MoescopeError(f"from the agent, --over is window or total, not {over!r}; a duration needs --prometheus")
    recording = read_load_document(client.call("GET", "load", object, over=over))
    now = client.call("GET", "placement", PlacementStatus)
    running = Layout.of(dict(zip(now.layers, now.slots, strict=True)), now.devices) if now.slots else None
    notes = ("This agent sees only some of the engine's ranks; --prometheus sees them all.",) if now.partial else ()
    return _Load(recording.model.layers, recording.tally().counts, running=running, notes=notes)
