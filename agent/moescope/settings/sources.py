"""Where settings come from: flags, then MOESCOPE_* variables, then a YAML file."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    SettingsError,
)

from moescope.errors import MoescopeError, printable
from moescope.formats.recording import blaming, read_text
from moescope.settings.agent import Settings
from moescope.settings.files import at_home


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """Flags that are None were not given. Raises MoescopeError, naming the setting."""
    stored = _read_config(at_home(config)) if config else {}

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(cls, settings_cls: type[BaseSettings], *_: Any, **sources: Any) -> Any:
            return sources["init_settings"], EnvSettingsSource(settings_cls), InitSettingsSource(settings_cls, stored)

    try:
        return Layered(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {_reason(fault)}" for fault in error.errors())
        raise MoescopeError(printable(f"bad setting {'; '.join(faults)}")) from None
    except SettingsError as error:
        raise MoescopeError(f"bad MOESCOPE_* variable: {error}") from None


def valid_settings(flags: Mapping[str, Any]) -> Settings:
    """The flags and variables that are valid, so that the agent still listens where it is looked for."""
    valid = Settings.model_construct()
    with suppress(SettingsError):
        given = EnvSettingsSource(Settings)() | {name: value for name, value in flags.items() if value is not None}
        for name, value in given.items():
            with suppress(ValidationError):
                Settings.__pydantic_validator__.validate_assignment(valid, name, value)
    return valid


def _reason(fault: Mapping[str, Any]) -> str:
    return "there is no such setting" if fault["type"] == "extra_forbidden" else str(fault["msg"])


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise MoescopeError(f"{repeated} is set twice")
        return super().construct_mapping(node, deep)


def _read_config(path: Path) -> dict[str, Any]:
    with blaming(path):
        text = read_text(path)
        try:
            stored = yaml.load(text, _StrictLoader) or {}
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else "?"
            raise MoescopeError(f"not valid YAML at line {line}: {error.problem}") from None
        except (yaml.YAMLError, ValueError) as error:  # The latter for what looks like a date, and is none.
            raise MoescopeError(f"not valid YAML: {error}") from None
        if not isinstance(stored, dict):
            raise MoescopeError("settings are written as `name: value`, one a line")
        return {str(name): value for name, value in stored.items() if value is not None}
