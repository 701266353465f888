"""The command line of a benchmark of throughput that runs itself again inside an engine's rig."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.paired import HEADING

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main(description, rig, measure, **variables):
    """`measure(model, seconds)` runs in the rig, with these variables set, and gives the rows under HEADING."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of measuring, after the engine has started")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--table", type=Path, help=argparse.SUPPRESS)  # Given to the process in the rig.
    options = parser.parse_args()
    if options.table:
        options.table.write_text("\n".join(measure(options.model, options.seconds)))
    else:
        print(HEADING, _run_in_rig(rig, variables), sep="\n")


def _run_in_rig(rig, variables):
    # The rigs have no pytest, which these import.
    from moescope.exchange.folder import Folder
    from tests.support.models import published
    from tests.support.rigs import in_rig

    environment = importlib.import_module(f"tests.support.{rig}").environment
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        home = Path(place)
        folder = Folder(home / "exchange")
        command = in_rig(rig, "python", "-P", *sys.argv, "--table", home / "table")
        run = subprocess.run(command, env=environment(home, folder, **variables), capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stdout[-4000:] + run.stderr[-4000:])
        (state,) = published(folder)
        assert not state.reports.error and state.totals.sampled.all()
        return (home / "table").read_text()
