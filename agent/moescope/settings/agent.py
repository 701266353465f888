"""The agent's settings: flags, then MOESCOPE_* variables, then a YAML file."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    NoDecode,
    SettingsConfigDict,
    SettingsError,
)

from moescope.errors import MoescopeError, printable
from moescope.exchange.folder import Folder
from moescope.formats.recording import blaming, read_text
from moescope.routing.tally import CAPACITY_FACTOR
from moescope.settings.conditions import ConditionSettings, Profile
from moescope.settings.controller import Action, ControllerSettings

log = logging.getLogger("moescope")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MOESCOPE_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    dir: Path | None = Field(None, description="The exchange folder. By default, a private one in /dev/shm.")
    listen: str = Field("127.0.0.1:9663", description="HOST:PORT to serve on. Port 0 takes a free one.")
    profile: Profile = Field("adaptive", description="How conditions are judged: `adaptive` or `fixed`.")
    auto: Annotated[tuple[Action, ...], NoDecode] = Field(
        (), description="Actions that the controller may take by itself, beyond growing the cache."
    )
    token: SecretStr | None = Field(None, description="A bearer token for writes, beside the random one in `dir`.")
    token_file: Path | None = Field(None, description="A file that holds the token, and is read again when it changes.")
    state_dir: Path | None = Field(None, description="For baselines, snapshots and the journal. By default, in `dir`.")
    baseline: Path | None = Field(None, description="A trace or load file to pin as the baseline.")
    window_seconds: float = Field(60, ge=1, le=86400, description="The sliding window of the gauges and the page.")
    stale_seconds: float = Field(15, ge=1, le=86400, description="Silence after which an engine's gauges disappear.")
    capacity_factor: float = Field(CAPACITY_FACTOR, gt=0, le=1000, description="Of the modelled overflow.")
    what_if_devices: int = Field(
        0, ge=0, le=1024, description="GPUs to spread the experts over, in order, if the engine has no placement."
    )
    expert_series_limit: int = Field(200_000, ge=0, description="The most series that /metrics/experts serves.")
    conditions: ConditionSettings = ConditionSettings()
    controller: ControllerSettings = ControllerSettings()

    @field_validator("auto", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("dir", "token_file", "state_dir", "baseline")
    @classmethod
    def _at_home(cls, value: Path | None) -> Path | None:
        return value and Path(os.path.expanduser(value))

    @field_validator("listen")
    @classmethod
    def _host_and_port(cls, value: str) -> str:
        if not re.fullmatch(r"\S+:[0-9]{1,5}", value) or int(value.rpartition(":")[2]) > 65535:
            raise ValueError("give HOST:PORT, such as 127.0.0.1:9663")
        return value

    @field_validator("token")
    @classmethod
    def _usable_token(cls, value: SecretStr | None) -> SecretStr | None:
        return value and SecretStr(_checked_token(value.get_secret_value()))

    @property
    def folder(self) -> Folder:
        return Folder.at(self.dir)

    @property
    def state_folder(self) -> Path:
        return self.state_dir or self.folder.agent / "state"


class _Unsourced(Settings):
    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> Any:
        return (sources["init_settings"],)


def _checked_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", token := token.strip()):
        raise MoescopeError("a token is 1 to 1,024 ASCII characters with no spaces")
    return token


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """Flags that are None were not given. Raises MoescopeError, naming the setting."""
    stored = _read_config(config) if config else {}

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(cls, settings_cls: type[BaseSettings], *_: Any, **sources: Any) -> Any:
            return sources["init_settings"], EnvSettingsSource(settings_cls), InitSettingsSource(settings_cls, stored)

    try:
        settings = Layered(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {_reason(fault)}" for fault in error.errors())
        raise MoescopeError(printable(f"bad setting {'; '.join(faults)}")) from None
    except SettingsError as error:
        raise MoescopeError(f"bad MOESCOPE_* variable: {error}") from None
    return settings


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


class LiveSettings:
    """Call it for the current settings. `refresh` takes up changes to the config file and the token file."""

    def __init__(self, flags: Mapping[str, Any], config: Path | None = None, *, keep_going: bool = False) -> None:
        """With `keep_going`, bad settings give way to the defaults, and a missing file counts as an empty one."""
        self.problem: str | None = None
        self.token: str | None = None
        self._flags = flags
        self._config = config
        self._keep_going = keep_going
        self._seen: list[bytes | None] | None = None
        try:
            self._load()
        except MoescopeError as error:
            if not keep_going:
                raise
            self._complain(error)
            if not hasattr(self, "_current"):
                self._current = self._fallback()

    def __call__(self) -> Settings:
        return self._current

    def refresh(self) -> None:
        """A change that is not valid leaves the settings as they were, and shows in `problem`."""
        contents = [_contents(path) for path in (self._config, self._current.token_file) if path]
        if contents != self._seen:
            self._seen = contents
            try:
                self._load()
            except MoescopeError as error:
                self._complain(error)

    def _load(self) -> None:
        settings = load_settings(self._flags, self._present(self._config))
        if running := getattr(self, "_current", None):  # These take a restart.
            settings = settings.model_copy(
                update={name: getattr(running, name) for name in ("dir", "listen", "state_dir")}
            )
        self._current = settings
        self.token = settings.token.get_secret_value() if settings.token else None
        if self.token is None and (path := self._present(settings.token_file)):
            with blaming(path):
                if _contents(path) != b"" and (text := read_text(path).strip()):
                    self.token = _checked_token(text)
        self.problem = None

    def _fallback(self) -> Settings:
        """The flags and variables that are valid, so that the agent still listens where it is looked for."""
        given = EnvSettingsSource(Settings)() | {
            name: value for name, value in self._flags.items() if value is not None
        }
        valid = Settings.model_construct()
        for name, value in given.items():
            with suppress(ValidationError):
                valid = valid.model_copy(update={name: getattr(_Unsourced(**{name: value}), name)})
        return valid

    def _present(self, path: Path | None) -> Path | None:
        return None if path and self._keep_going and not path.exists() else path

    def _complain(self, error: MoescopeError) -> None:
        if str(error) != self.problem:
            log.warning("%s", error)
        self.problem = str(error)


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
