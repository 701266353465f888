"""`rebalance plan`."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from moescope.api.control import MAX_WAIT_SECONDS
from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.cli.group import new_app
from moescope.cli.paths import would_overwrite
from moescope.cli.rebalance.options import AsJson, Experts, StepTokens, TakesTestFiles, Test
from moescope.errors import MoescopeError, printable
from moescope.routing.actions import check_range

Format = Literal["sglang", "vllm", "trtllm"]

_BY_SUFFIX: dict[str, Format] = {".json": "sglang", ".npz": "vllm", ".yaml": "trtllm", ".yml": "trtllm"}
_ENGINES = {"sglang": "SGLang", "vllm": "vLLM", "trtllm": "TensorRT-LLM", None: "vLLM and SGLang"}
_WAIT_SECONDS = 60  # An engine may move one layer a step, and a step may take most of a second.

app = new_app()


@app.command(cls=TakesTestFiles)
def command(
    loads: Annotated[
        list[Path] | None,
        typer.Argument(metavar="LOAD", help="Traces or load files, oldest first. By default, the live agent."),
    ] = None,
    test: Test = None,
    devices: Annotated[int | None, typer.Option(help="GPUs that share the experts. By default, as now.")] = None,
    slots: Annotated[int | None, typer.Option(help="Slots a layer, over all GPUs. Spare ones hold replicas.")] = None,
    nodes: Annotated[int | None, typer.Option(help="Machines. With --groups, each group stays on one.")] = None,
    groups: Annotated[int | None, typer.Option(help="The router's groups of experts: n_group in its config.")] = None,
    current: Annotated[Path | None, typer.Option(help="The plan in use, to move as little as possible.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Balance as well as possible, whatever moves.")] = False,
    format: Annotated[Format | None, typer.Option(help="By default, from the suffix of --out.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The plan file to write.")] = None,
    step_tokens: StepTokens = None,
    experts: Experts = None,
    dense_layers: Annotated[int, typer.Option(help="Leading dense layers that the load leaves out.")] = 0,
    model_layers: Annotated[int | None, typer.Option(help="For SGLang: all layers, if the last is dense.")] = None,
    prometheus: Annotated[str | None, typer.Option(metavar="URL", help="Read a whole deployment's load here.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Select series in Prometheus.")] = None,
    over: Annotated[
        str | None, typer.Option(help="From the agent: window (default) or total. From Prometheus: a duration (1h).")
    ] = None,
    allow_partial: Annotated[bool, typer.Option("--allow-partial", help="Go on if Prometheus lacks data.")] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Have the live engine move its experts, if it pays.")] = False,
    force: Annotated[bool, typer.Option("--force", help="With --apply: even if it does not pay.")] = False,
    wait: Annotated[float, typer.Option(help="With --apply: seconds to wait for the move.")] = _WAIT_SECONDS,
    reason: Annotated[str, typer.Option(help="With --apply: why, for the journal.")] = "",
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
    as_json: AsJson = False,
) -> None:
    """Plan which GPU holds which expert. It changes no output. The engine loads the file, or takes it with --apply."""
    from moescope.cli.rebalance import PENDING
    from moescope.cli.rebalance.figures import NOTHING_UNSEEN, Figures, samples
    from moescope.cli.rebalance.live import LiveEngine
    from moescope.cli.rebalance.loads import check_files, from_agent, from_files, from_prometheus
    from moescope.formats.plans import Layout, read_plan, write_plan
    from moescope.routing.model import MAX_LAYERS
    from moescope_rebalance.placement import plan
    from moescope_rebalance.placement.planner import most_varying_slots
    from moescope_rebalance.placement.traffic import Trial

    files = [*(loads or ()), *(test or ())]
    if sum(source is not None for source in (loads or None, prometheus, None if apply else dir or url)) > 1:
        raise MoescopeError("give one source of load: files, --prometheus, or the agent's --dir or --url")
    if ((label or allow_partial) and prometheus is None) or (over and loads):
        raise MoescopeError("--label or --allow-partial needs --prometheus, and --over does not apply to a file")
    if (step_tokens is not None and not files) or (experts is not None and not loads):
        raise MoescopeError("--step-tokens and --experts apply only to files")
    if apply and (devices, slots, current) != (None, None, None):
        raise MoescopeError("--apply plans for the engine as it is now; leave out --devices, --slots and --current")
    if (force or reason) and not apply:
        raise MoescopeError("--force and --reason need --apply")
    check_range("--wait", wait, 0, MAX_WAIT_SECONDS, " seconds")
    if out and (format := format or _BY_SUFFIX.get(out.suffix.lower())) is None:
        raise MoescopeError("give --format sglang, vllm or trtllm, or end --out in .json, .npz or .yaml")
    if would_overwrite(out, *files):
        raise MoescopeError("--out would overwrite the load; name another file")
    check_files(files)
    live = LiveEngine.of(Client.find(dir, url, model, engine)) if apply or (not loads and prometheus is None) else None
    if live and apply:
        live.check_movable()
    if loads:
        load = from_files(loads, experts, step_tokens)
    elif prometheus is not None:
        load = from_prometheus(prometheus, over or "1h", label or [], allow_partial, model=model, engine=engine)
    else:
        assert live is not None
        load = from_agent(live.client, over or "window")
    load = load.tested_on(test or (), step_tokens)
    room = MAX_LAYERS - max(load.depth - 1, load.layers[-1])
    if not 0 <= dense_layers < room:
        raise MoescopeError(f"--dense-layers must be from 0 to {room - 1}, not {dense_layers}")
    layers, experts = tuple(layer + dense_layers for layer in load.layers), load.experts

    old = read_plan(current, layers) if current else live.layout if live else None
    if devices is None and (devices := old.devices if old else None) is None:
        raise MoescopeError("give --devices: the number of GPUs that share the experts")
    if old and not current and old.devices != devices:
        old = None  # A plan for other hardware than the engine has now.
    if live and apply:
        live.check_fits(layers, experts)
    # On the engine's own GPUs, a plan keeps groups on nodes as the engine's policy does.
    own = live.balancer if live and old and not current else None
    nodes = nodes if nodes is not None else own.nodes if own else 1
    groups = groups if groups is not None else own.groups if own else 1
    before = old.placement(layers, devices) if old else None
    planner = partial(
        plan, devices=devices, slots=slots, nodes=nodes, groups=groups, current=before, fresh=fresh, engine=format
    )
    trial = Trial.of(planner, load.traffic, load.test)
    figures, placement = Figures.of(trial, before), trial.seen.placement
    slots = placement.slots.shape[1]

    # Layers without load keep their rows, since an engine refuses a plan that lacks one.
    kept = {layer: row for layer, row in old.rows.items() if len(row) == slots} if old else {}
    rows = kept | dict(zip(layers, placement.slots, strict=True))
    least = max(rows) + 1
    if model_layers is not None and not least <= model_layers <= MAX_LAYERS:
        raise MoescopeError(f"--model-layers must be from {least} to {MAX_LAYERS}, not {model_layers}")
    if out and format:
        depth = model_layers or max(least, load.depth + dense_layers)
        write_plan(out, format, Layout(rows, devices), experts, depth)

    notes = list(load.notes)
    if live and live.partial and not loads and prometheus is None:
        notes.append("This agent sees only some of the engine's ranks; --prometheus sees them all.")
    if trial.unseen is None:
        notes.append(NOTHING_UNSEEN)
    if len(load.traffic) > 1 and slots > (most := most_varying_slots(len(layers))):
        notes.append(f"With more than {most:,} slots, the plan is made for the sum of the samples.")
    if groups % nodes:
        notes.append("--groups is no multiple of --nodes, so any expert can go to any node, as in the engines.")
    if out and format == "sglang" and out.suffix != ".json":
        notes.append("SGLang reads this file only if its name ends in .json.")

    def say(line: str) -> None:
        if not as_json:
            typer.echo(printable(line))

    routes = f"{load.traffic.steps().sum():,.0f} routes in {samples(len(load.traffic))}"
    say(f"{len(layers)} layers of {experts} experts, {routes}; {slots} slots on {devices} GPUs")
    replaced = "the current placement" if old else f"the starting order of {_ENGINES[format]}"
    for line in (*figures.lines(replaced), *notes):
        say(line)
    if out or not apply:
        say(f"Wrote {out}. {_how_to_load(format, out, slots - experts)}" if out else "Nothing was written: give --out.")
    job = live.apply(placement, reason, wait, say) if live and apply and (force or trial.judged.worthwhile) else None
    if apply and job is None:
        say("Nothing was moved; --force applies it anyway.")
    if as_json:
        shape = {"layers": layers, "experts": experts, "devices": devices, "slots": slots, "samples": len(load.traffic)}
        applied = {"job": job and asdict(job)} if apply else {}
        typer.echo(json.dumps(shape | figures.document() | {"notes": notes} | applied))
    if job and job.state != "done":
        raise typer.Exit(PENDING)


def _how_to_load(format: Format | None, out: Path, spare: int) -> str:
    if format == "sglang":
        return f"SGLang: --init-expert-location {shlex.quote(str(out))} --ep-num-redundant-experts {spare}"
    if format == "vllm":
        config = shlex.quote(json.dumps({"initial_placement": str(out), "rebalance": False}))
        return f"vLLM, for the models that accept it: --enable-expert-parallel --enable-eplb --eplb-config {config}"
    return "TensorRT-LLM: give its path as moe_config.load_balancer."
