"""What `moescope` and `rebalance` share as Typer groups.

A context is typed as Any, since its class is Click's or Typer's own copy of it, depending on Typer's version.
"""

import atexit
import copy
import gc
import importlib
import sys
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup

from moescope.errors import MoescopeError, printable

_SHARED_OPTIONS = ("dir", "url", "model", "engine")  # may stand before a subcommand as well as after it


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_conflicts(ctx, args)
        return super().parse_args(ctx, args)


class Group(TyperGroup):
    """Imports only the subcommand that is asked for, so that no command pays for the others at start-up."""

    package: ClassVar[str]  # has a module for each subcommand, with a function `command` or a group `app`
    summaries: ClassVar[dict[str, str]] = {}  # of those subcommands, for --help

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        for name, summary in self.summaries.items():
            self.add_command(TyperCommand(name, short_help=summary))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_conflicts(ctx, args)
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        given = [option for option in ctx.params if ctx.get_parameter_source(option).name == "COMMANDLINE"]
        if set(given) - set(_SHARED_OPTIONS):
            raise MoescopeError(f"put the options after `{ctx.command_path} {name}`")
        if name in self.summaries:
            module = importlib.import_module(f"{self.package}.{name}")
            if (app := getattr(module, "app", None)) is None:
                app = new_app()
                app.command(cls=Command, context_settings=getattr(module, "CONTEXT", None))(module.command)
            command = typer.main.get_command(app)
        return name, command, [*(f"--{option}={ctx.params[option]}" for option in given), *rest]


def new_app(**options: Any) -> typer.Typer:
    # Rich would double the start-up time of --help.
    return typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, **options)


def run_app(app: typer.Typer) -> None:
    """Runs it, with one line and status 2 for an error that the user can mend."""
    atexit.register(gc.freeze)  # Skips the collections at exit, which cost a short command as much as urllib3's import.
    try:
        app()
    except MoescopeError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)


def _refuse_conflicts(ctx: Any, args: list[str]) -> None:
    """Of two values for one option, Typer would keep the last. So a copy of the command first collects them all."""
    single = [param for param in ctx.command.params if param.param_type_name == "option" and not param.multiple]
    collector = copy.copy(ctx.command)
    collector.params = [copy.copy(param) for param in collector.params]
    for param in collector.params:
        param.multiple = param.param_type_name == "option"
    values, _, _ = collector.make_parser(ctx).parse_args(list(args))
    for param in single:
        texts = set(values.get(param.name) or ())
        if len(texts) > 1 and len({param.process_value(ctx, text) for text in texts}) > 1:
            raise MoescopeError(f"{'/'.join(param.opts + param.secondary_opts)} has two different values; give one")
