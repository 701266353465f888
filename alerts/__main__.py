"""Writes the rule files."""

from __future__ import annotations

import argparse
from pathlib import Path

import yaml

from alerts import agent, check, fleet, gpu, rollout, routing, spread

RULES = Path(__file__).with_name("rules")
RUNBOOKS = "alerts/runbooks"
_COMPONENTS = {
    "check": check.rules,
    "routing": routing.rules,
    "spread": spread.rules,
    "agent": agent.rules,
    "gpu": gpu.rules,
    "fleet": fleet.rules,
    "rollout": rollout.rules,
}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text or "{" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def files(runbooks: str = RUNBOOKS, keep_firing: bool = True) -> dict[str, str]:
    """The text of each rule file, by name."""
    texts = {}
    for component, build in _COMPONENTS.items():
        rules = build()
        for rule in rules:
            if "alert" in rule:
                rule["annotations"]["runbook_url"] = f"{runbooks.rstrip('/')}/{rule['alert']}.md"
            if not keep_firing:
                rule.pop("keep_firing_for", None)
        groups = {"groups": [{"name": f"moescope-{component}", "rules": rules}]}
        text = yaml.dump(groups, Dumper=_Dumper, sort_keys=False, width=1000)
        texts[f"{component}.yaml"] = f"# Written by `python -m alerts` from alerts/{component}.py.\n{text}"
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m alerts", description=__doc__)
    parser.add_argument("--runbooks", default=RUNBOOKS, metavar="URL", help="where alerts/runbooks/ is published")
    parser.add_argument("--out", type=Path, default=RULES, metavar="DIR", help="by default, alerts/rules/")
    parser.add_argument("--no-keep-firing", action="store_true", help="for vmalert before 1.92, which refuses it")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        for name, text in files(options.runbooks, not options.no_keep_firing).items():
            (options.out / name).write_text(text)
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")


if __name__ == "__main__":
    main()
