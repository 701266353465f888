"""`moescope doctor`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from moescope.api.status import Status
from moescope.cli.client import Client, Dir, Url
from moescope.doctor.agent import check_nvml, check_status
from moescope.doctor.diagnosis import Diagnosis
from moescope.doctor.folder import check_folder
from moescope.doctor.processes import check_processes
from moescope.errors import MoescopeError, printable
from moescope.exchange.folder import Folder


def command(
    dir: Dir = None,
    url: Url = None,
    pid: Annotated[int | None, typer.Option(min=1, help="The one vLLM or SGLang server to look into.")] = None,
) -> None:
    """Find out why nothing shows up, and say what to do. It changes nothing, and exits 1 if it finds a fault."""
    faults = 0
    for diagnosis in _diagnoses(dir, url, pid):
        faults += diagnosis.level == "fault"
        print(f"{diagnosis.level:<5}  {diagnosis.topic:<8}  {printable(diagnosis.text)}")
        if diagnosis.remedy:
            print(f"{'':17}{printable(diagnosis.remedy)}")
    raise typer.Exit(1 if faults else 0)


def _diagnoses(dir: Path | None, url: str | None, pid: int | None) -> Iterator[Diagnosis]:
    folder, status = Folder.at(dir), None
    try:
        client = Client.find(None if url else dir, url)
        status = client.call("GET", "status", Status, timeout=10)
        agent = Diagnosis("ok", "agent", f"it answers at {client.url}")
    except MoescopeError as error:
        start = shlex.join(["moescope", "agent", "--dir", str(folder.root)])
        agent = Diagnosis("fault", "agent", str(error).partition("; ")[0], "Check --url." if url else f"Run {start}")
    local = url is None or dir is not None or pid is not None  # An agent elsewhere has another machine's folder.
    if local:
        if dir is None and status and not folder.root.exists():  # The agent at the default address knows its folder.
            folder = Folder.at(status.dir)
        yield from check_folder(folder)
        for diagnosis in check_processes(folder, pid):
            # A machine may run other servers too, which are no fault if the one that was meant shows up.
            bystander = diagnosis.level == "fault" and pid is None and status and any(e.up for e in status.engines)
            yield Diagnosis("note", diagnosis.topic, diagnosis.text, diagnosis.remedy) if bystander else diagnosis
    yield agent
    if status:
        yield from check_status(status)
    elif local:
        yield check_nvml()
