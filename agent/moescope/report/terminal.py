"""The report in a terminal. Every string goes in as `Text`, so that no name is read as Rich markup."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from moescope.report import outline
from moescope.report.document import Document

_MARK = "!"
_STYLES = {"critical": "red", "warning": "yellow", "info": "blue", "healthy": "green", "unknown": "yellow"}


def show(report: Document, console: Console) -> None:
    """The verdict comes last, where the eye is once the tables have scrolled by."""
    console.print(Text(outline.title(report), "bold"), Text(outline.facts(report), "dim"), sep="\n", soft_wrap=True)
    tables, faulty = list(outline.tables(report)), set(map(str, outline.faulty_layers(report)))
    for table in (tables[-1], *tables[:-1]):
        marked = faulty if table.key == "layers" else set()
        caption = table.caption + f" {_MARK} marks a layer with a fault." * bool(marked)
        console.print(Text(f"\n{table.title}", "bold"), Text(caption, "dim"), sep="\n")
        if table.rows:
            # A heading is as wide as its longest word, so that the table of layers fits 80 columns.
            headings = (Text(heading.replace(" ", "\n", table.key == "layers")) for heading in table.headings)
            columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
            grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for first, *others in table.rows:
                grid.add_row(Text(f"{_MARK} {first}", "bold") if first in marked else Text(first), *map(Text, others))
            console.print(grid)
    state, verdict = outline.headline(report)
    console.print(Text(f"\n{verdict}", f"bold {_STYLES[state]}"))
    if perplexity := outline.perplexity(report):
        console.print(Text(perplexity))
    for held in report["conditions"]:
        label = Text(f"{held['severity']}: {held['condition']}", _STYLES[held["severity"]])
        console.print(label + Text(f" ({outline.where(held)})", "default"))
        console.print(Padding(Text(f"{held['summary']}\n{held['advice']}"), (0, 0, 0, 2), expand=False))
    for note in report["notes"]:
        console.print(Text(f"Note: {note}", "dim"))
