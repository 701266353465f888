"""The options that `rebalance plan` and `rebalance size` share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moescope.cli.group import Command

Test = Annotated[
    list[Path] | None, Option(metavar="LOAD...", help="The traffic to score on. By default, the load's later half.")
]
StepTokens = Annotated[int | None, Option(help="Tokens in a step of a trace, over all GPUs (512).")]
Experts = Annotated[int | None, Option(help="Experts in a layer, for files that do not say.")]
Groups = Annotated[int, Option(help="The router's groups of experts: n_group in its config.")]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]


class TakesTestFiles(Command):
    """Gives `--test` every file up to the next option. Typer would take one, and plan on the rest of `later/*`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        option = ""
        for arg in args:
            if arg.startswith("-"):
                option = arg.partition("=")[0]
            elif option == "--test" and spelled[-1] != option:
                spelled.append(option)
            spelled.append(arg)
        return super().parse_args(ctx, spelled)
