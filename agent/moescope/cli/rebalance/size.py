"""`rebalance size`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.group import new_app
from moescope.cli.rebalance.options import AsJson, Experts, Groups, StepTokens, TakesTestFiles, Test
from moescope.errors import MoescopeError, printable, within

MAX_ROWS = 64  # each takes several plans
_BYTES_A_WEIGHT = 2  # bfloat16, where only the number of weights is known
_MIB, _GIB = 1 << 20, 1 << 30

Columns = Mapping[str, tuple[str, str]]  # For each key of a row, its heading and its format.
_PLACEMENTS: Columns = {
    "devices": ("GPUs", "d"),
    "spare": ("Spare", "d"),
    "experts_per_device": ("Experts a GPU", ",d"),
    "gib_per_device": ("GiB a GPU", ".2f"),
    "in_order": ("In order", ".3f"),
    "static": ("Static", ".3f"),
    "rebalanced": ("Rebalanced", ".3f"),
    "copies": ("Copies", ",.0f"),
    "busiest": ("Busiest GPU", ".2%"),
}
_OFFLOADS: Columns = {
    "resident": ("Resident a layer", "d"),
    "gib": ("GiB in all", ".2f"),
    "misses": ("Routes that miss", ".1%"),
}

app = new_app()


@app.command(cls=TakesTestFiles)
def command(
    loads: Annotated[list[Path], typer.Argument(metavar="LOAD", help="Traces or load files, oldest first.")],
    test: Test = None,
    devices: Annotated[str | None, typer.Option(metavar="LIST", help="Numbers of GPUs, such as 8,16,32.")] = None,
    spare: Annotated[str | None, typer.Option(metavar="LIST", help="Spare slots a layer, such as 0,32.")] = None,
    node_devices: Annotated[int | None, typer.Option(help="GPUs in a machine, to keep each group on one.")] = None,
    groups: Groups = 1,
    expert_mib: Annotated[float | None, typer.Option(help="The size of one expert's weights, in MiB.")] = None,
    step_tokens: StepTokens = None,
    experts: Experts = None,
    as_json: AsJson = False,
) -> None:
    """Compare numbers of GPUs and of spare slots, each with one plan and with rebalancing, on unseen traffic."""
    from moescope.cli.rebalance.figures import NOTHING_UNSEEN, samples
    from moescope.cli.rebalance.loads import check_files, from_files
    from moescope_rebalance.placement import sizing

    counts, spares = _numbers("--devices", devices), _numbers("--spare", spare)
    within("rows", len(counts or [0]) * len(spares or [0]), MAX_ROWS)
    if expert_mib is not None and not 0 < expert_mib < math.inf:
        raise MoescopeError(f"--expert-mib must be a number above 0, not {expert_mib}")
    check_files([*loads, *(test or ())])
    load = from_files(loads, experts, step_tokens).tested_on(test or (), step_tokens)
    layers, experts, notes = len(load.layers), load.experts, list(load.notes)
    topologies = sizing.topologies(layers, experts, counts, spares, node_devices, groups)
    earlier, later = (load.traffic, load.test) if load.test else load.traffic.split(2)
    unseen = len(later)
    if not unseen:
        later = earlier
        notes.append(NOTHING_UNSEEN)

    expert_gib = expert_mib and expert_mib * _MIB / _GIB
    if expert_gib is None and load.parameters:
        expert_gib = load.parameters.routed / (layers * experts) * _BYTES_A_WEIGHT / _GIB
        notes.append(f"Memory is for weights of {_BYTES_A_WEIGHT} bytes. For another precision, give --expert-mib.")
    elif expert_gib is None:
        notes.append("The load does not say how large an expert is. For memory, give --expert-mib.")

    def say(line: str) -> None:
        if not as_json:
            typer.echo(printable(line))

    scored = f"{samples(unseen)} of unseen traffic" if unseen else "the load that was planned for"
    say(f"{layers} layers of {experts} experts. Balancedness on {scored}:")
    say(_heading(_PLACEMENTS))
    placements, offloads = [], []
    for topology in topologies:
        held = layers * topology.slots // topology.devices
        row = {"devices": topology.devices, "slots": topology.slots, "spare": topology.slots - experts}
        memory = {"experts_per_device": held, "gib_per_device": expert_gib and held * expert_gib}
        placements.append(row | memory | asdict(sizing.outlook(topology, earlier, later if unseen else None)))
        say(_line(_PLACEMENTS, placements[-1]))
    for line in ("", "With experts offloaded:", _heading(_OFFLOADS)):
        say(line)
    for resident, misses in sizing.misses(earlier, later).items():
        offloads.append({"resident": resident, "gib": expert_gib and layers * resident * expert_gib, "misses": misses})
        say(_line(_OFFLOADS, offloads[-1]))
    for note in notes:
        say(note)
    if as_json:
        shape = {"layers": load.layers, "experts": experts, "unseen_samples": unseen}
        typer.echo(json.dumps(shape | {"placements": placements, "offloads": offloads, "notes": notes}))


def _numbers(option: str, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", text):
        raise MoescopeError(f"{option} must list whole numbers, such as 8,16,32, not {text!r:.40}")
    return None if text is None else [int(number) for number in text.split(",")]


def _heading(columns: Columns) -> str:
    return "  ".join(heading for heading, _ in columns.values())


def _line(columns: Columns, row: Mapping[str, object]) -> str:
    cells = ((heading, "-" if row[key] is None else format(row[key], form)) for key, (heading, form) in columns.items())
    return "  ".join(cell.rjust(len(heading)) for heading, cell in cells)
