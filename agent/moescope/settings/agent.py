"""Every setting of the agent."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    SettingsConfigDict,
)

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.http import checked_peer
from moescope.routing.tally import CAPACITY_FACTOR
from moescope.settings.check import CheckSettings
from moescope.settings.conditions import ConditionSettings, Profile
from moescope.settings.controller import AutoName, ControllerSettings
from moescope.settings.files import UserPath


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MOESCOPE_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    dir: UserPath | None = Field(None, description="The exchange folder. By default, a private one in /dev/shm.")
    listen: str = Field("127.0.0.1:9663", description="HOST:PORT to serve on. Port 0 takes a free one.")
    profile: Profile = Field("adaptive", description="How conditions are judged: `adaptive` or `fixed`.")
    auto: Annotated[tuple[AutoName, ...], NoDecode] = Field(
        (), description="Actions that the controller may take by itself, beyond growing the cache."
    )
    token: SecretStr | None = Field(None, description="A bearer token for writes, beside the random one in `dir`.")
    token_file: UserPath | None = Field(
        None, description="A file that holds the token, and is read again when it changes."
    )
    peers: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="HOST:PORT of other agents with the same token. A name may have many addresses."
    )
    state_dir: UserPath | None = Field(
        None, description="For baselines, checks, snapshots and the journal. By default, under ~/.local/state/moescope."
    )
    baseline: UserPath | None = Field(None, description="A trace or load file to pin as the baseline.")
    window_seconds: float = Field(60, ge=1, le=86400, description="The sliding window of the gauges and the page.")
    stale_seconds: float = Field(15, ge=1, le=86400, description="Silence after which an engine's gauges disappear.")
    capacity_factor: float = Field(CAPACITY_FACTOR, gt=0, le=1000, description="Of the modelled overflow.")
    what_if_devices: int = Field(
        0, ge=0, le=1024, description="GPUs to spread the experts over, in order, if the engine has no placement."
    )
    expert_series_limit: int = Field(200_000, ge=0, description="The most series that /metrics/experts serves.")
    check: CheckSettings = CheckSettings()
    conditions: ConditionSettings = ConditionSettings()
    controller: ControllerSettings = ControllerSettings()

    @field_validator("auto", "peers", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("listen")
    @classmethod
    def _host_and_port(cls, value: str) -> str:
        if not re.fullmatch(r"\S+:[0-9]{1,5}", value) or int(value.rpartition(":")[2]) > 65535:
            raise ValueError("give HOST:PORT, such as 127.0.0.1:9663")
        return value

    @field_validator("peers")
    @classmethod
    def _peers(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(checked_peer, value))

    @field_validator("token")
    @classmethod
    def _usable_token(cls, value: SecretStr | None) -> SecretStr | None:
        return value and SecretStr(checked_token(value.get_secret_value()))

    @property
    def folder(self) -> Folder:
        return Folder.at(self.dir)


def checked_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", token := token.strip()):
        raise MoescopeError("a token is 1 to 1,024 ASCII characters with no spaces")
    return token
