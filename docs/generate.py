"""Writes the reference tables of metrics.md and settings.md from the code: `python -m docs.generate`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_json

from moescope import collectors
from moescope.collectors.metric import Metric
from moescope.settings.agent import Settings

MARK = "<!-- Everything below is written by `python -m docs.generate`. -->\n"


def metric_tables() -> Iterator[str]:
    for module in pkgutil.iter_modules(collectors.__path__):
        members = vars(importlib.import_module(f"{collectors.__name__}.{module.name}")).values()
        if metrics := [member for member in members if isinstance(member, Metric)]:
            yield f"\n## `{module.name}`\n\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|"
            for metric in metrics:
                yield f"| `{metric.name}` | {metric.kind} | {', '.join(metric.labels)} | {metric.help} |"


def setting_tables(model: type[BaseModel] = Settings, title: str = "Agent") -> Iterator[str]:
    yield f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|"
    sections = {}
    for name, field in model.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            sections[name] = type(default)
        else:
            shown = "" if default is None else f"`{to_json(default).decode()}`"
            yield f"| `{name}` | {shown} | {field.description} |"
    for name, section in sections.items():
        yield from setting_tables(section, f"Under `{name}`")


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    tables = {"metrics.md": metric_tables(), "settings.md": setting_tables()}
    paths = {Path(__file__).with_name(name): lines for name, lines in tables.items()}
    return {
        path: path.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"
        for path, lines in paths.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
