"""`moescope demo`."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from moescope.cli.agent import Auto, Config, Listen, Profile, start_logging, stop_signal
from moescope.cli.client import Dir
from moescope.cli.scratch import scratch_folder
from moescope.errors import MoescopeError

_LOOPBACK = ("127.", "localhost:", "[::1]:")
_WINDOW_SECONDS = 15  # Short, so that an injected fault fills the heatmap while one watches.


def command(
    listen: Listen = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run this transformers model, not a replay.")
    ] = None,
    dir: Dir = None,
    config: Config = None,
    profile: Profile = None,
    auto: Auto = None,
) -> None:
    """Show the whole product on one machine: a replayed Granite trace, or a real model, on the live page."""
    from moescope.demo import trace
    from moescope.demo.fault import Fault
    from moescope.exchange.presence import TOKEN
    from moescope.server.serving import serving
    from moescope.settings.live import LiveSettings
    from moescope.settings.sources import load_settings

    start_logging()
    stop, fault = stop_signal(), Fault(injected=False)
    flags: dict[str, object] = {"dir": dir, "listen": listen, "profile": profile, "auto": auto}
    given = load_settings(flags, config)
    if model is None and "window_seconds" not in given.model_fields_set:
        flags["window_seconds"] = _WINDOW_SECONDS
    with ExitStack() as stack:
        root = stack.enter_context(scratch_folder(given.dir))
        # What the demo learns must not become the baseline of a model that is really served.
        flags |= {"dir": root, "state_dir": given.state_dir or root / "agent" / "demo"}
        agent = stack.enter_context(serving(LiveSettings(flags, config), fault))
        print(
            f"Loading {model}, to run it live." if model else "This is a replay of a recorded Granite trace, in a loop."
        )
        if sys.stdout.isatty() or given.listen.startswith(_LOOPBACK):
            print(f"Open {agent.url}/#token={agent.local_token}")
        else:  # Whoever can read a log must not be able to write.
            print(f"Open {agent.url}/. To change anything, add #token= and the text of {root / 'agent' / TOKEN}.")
        print(f"Exchange folder: {root}. Ctrl-C stops.", flush=True)
        try:
            if model is None:
                trace.play(agent.control, fault, stop)
            else:
                from moescope.demo import live

                live.play(model, agent.control, fault, stop)
        except OSError as error:
            raise MoescopeError(f"cannot write to {root}: {error.strerror}") from None
