"""Writes the dashboards' JSON."""

from __future__ import annotations

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import experts, fleet, gpus, rollout

JSON = Path(__file__).with_name("json")
_PAGES = {"fleet": fleet.build, "experts": experts.build, "gpus": gpus.build, "rollout": rollout.build}


def files() -> dict[str, str]:
    """The text of each dashboard, by file name."""
    encoder = JSONEncoder(indent=2, sort_keys=True)
    return {f"{name}.json": encoder.encode(build()) + "\n" for name, build in _PAGES.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (JSON / name).write_text(text)
