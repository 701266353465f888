"""The settings of live checks."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from moescope.settings.files import UserPath


class CheckSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    enabled: bool = Field(True, description="Check vLLM and SGLang unasked. `moescope check` works either way.")
    interval_seconds: float = Field(300, ge=1, le=86400, description="Time between checks, if there was other traffic.")
    timeout_seconds: float = Field(120, ge=1, le=3600, description="How long a check waits for the engine's answer.")
    reference: UserPath | None = Field(None, description="A saved check to compare with, in place of earlier ones.")
    api_key: SecretStr | None = Field(None, description="The engine's API key, if it has one.")
    api_key_file: UserPath | None = Field(None, description="A file that holds that key, and is read for each check.")
