"""The `moescope` command, run in this process."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from importlib.resources import files
from unittest import mock

from moescope.cli.main import main

DEMO = files("moescope") / "demo" / "granite.npz"


@dataclass
class Result:
    status: int
    out: str
    err: str


def moescope(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["moescope", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Result(status, out.getvalue(), err.getvalue())


def reported(*arguments):
    """What `moescope report --json` prints, which has to be strict JSON."""
    result = moescope("report", *arguments, "--json")
    assert result.status == 0, result.err

    def refuse(constant):
        raise AssertionError(f"{constant} in the JSON")

    return json.loads(result.out, parse_constant=refuse)


def refusal(*arguments):
    """The one line that the command fails with."""
    result = moescope(*arguments)
    assert (result.status, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert line.isprintable()
    return line
