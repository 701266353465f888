"""Writes the lists in docs/reference from the code: `python -m docs.generate`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel
from pydantic_core import to_json

from alerts.__main__ import files as rule_files
from moescope import collectors
from moescope.collectors.metric import Metric
from moescope.settings.agent import Settings

MARK = "<!-- Everything below is written by `python -m docs.generate`. -->\n"
REFERENCE = Path(__file__).with_name("reference")


def metric_lists() -> Iterator[str]:
    """A list for each collector, under the labels that all of its metrics have."""
    for module in pkgutil.iter_modules(collectors.__path__):
        members = vars(importlib.import_module(f"{collectors.__name__}.{module.name}")).values()
        if metrics := [member for member in members if isinstance(member, Metric)]:
            shared = [label for label in metrics[0].labels if all(label in each.labels for each in metrics)]
            by = f", by {' and '.join(shared)}" if shared else ""
            yield f"\n## `{module.name}`{by}\n"
            for metric in metrics:
                own = ",".join(label for label in metric.labels if label not in shared)
                name = f"{metric.name}{{{own}}}" if own else metric.name
                yield f"- `{name}`{' (histogram)' if metric.kind == 'histogram' else ''}: {metric.help}"


def setting_lists(model: type[BaseModel] = Settings, title: str = "Agent") -> Iterator[str]:
    yield f"\n## {title}\n"
    sections = {}
    for name, field in model.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            sections[name] = type(default)
        else:
            shown = to_json(default).decode().strip('"')
            yield f"- `{name}`{'' if shown in ('null', '[]') else f' ({shown})'}: {field.description}"
    for name, section in sections.items():
        yield from setting_lists(section, f"Under `{name}`")


def alert_lists() -> Iterator[str]:
    rules = [rule for text in rule_files().values() for rule in yaml.safe_load(text)["groups"][0]["rules"]]
    for severity in ("critical", "warning", "info"):
        names = sorted({rule["alert"] for rule in rules if "alert" in rule and rule["labels"]["severity"] == severity})
        yield f"\n## {severity.capitalize()}\n"
        yield ",\n".join(f"[{name}](../../alerts/runbooks/{name}.md)" for name in names)


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    lists = {"metrics.md": metric_lists(), "settings.md": setting_lists(), "alerts.md": alert_lists()}
    paths = {REFERENCE / name: lines for name, lines in lists.items()}
    return {
        path: path.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"
        for path, lines in paths.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
