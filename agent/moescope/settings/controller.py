"""The controller's limits. docs/steer.md says how they are used."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from moescope.api.control import LEASE_SECONDS
from moescope.routing.actions import BIAS, CAPACITY_FACTOR, TAU
from moescope.settings.files import UserPath

# What `--auto` may list. The cache is automatic anyway.
AutoName = Literal["tau", "bias", "capacity", "cache", "placement"]

_TAU, _BIAS, _CAPACITY = TAU.limits, BIAS.limits, CAPACITY_FACTOR.limits


class ControllerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    frozen: bool = Field(False, description="Take no automatic action at all, not even on the cache.")
    pause_seconds: float = Field(10, ge=0, le=86400, description="Pause after an automatic action.")
    review_seconds: float = Field(
        300, ge=1, le=86400, description="Wait before another try at an action that failed or had nothing to gain."
    )
    lease_seconds: float = Field(
        LEASE_SECONDS, ge=2, le=3600, description="How long an automatic change, or one on trial, outlives its agent."
    )
    sample_tokens: int = Field(512, ge=32, le=8192, description="Tokens that a dry run samples.")
    verify_tokens: int = Field(1024, ge=64, le=1 << 20, description="Tokens that an action's effect is measured on.")

    budget: float = Field(0.042, gt=0, le=1, description="Share of routing weight that an automatic bias may move.")
    restore_budget: float = Field(
        0.35, gt=0, le=1, description="The same for a temperature, which only ever restores the baseline's entropy."
    )
    tau_step: float = Field(2.5, gt=1, le=10, description="Largest factor by which one action changes tau.")
    tau_limit: float = Field(4, gt=1, le=_TAU[1], description="An automatic tau stays within this factor of 1.")
    bias_step: float = Field(0.3, ge=_BIAS[0], le=_BIAS[1], description="Largest change of a bias in one action.")
    bias_limit: float = Field(0.4, ge=_BIAS[0], le=_BIAS[1], description="Bound of an automatic bias, in logits.")
    capacity_step: float = Field(1.5, gt=1, le=10, description="Largest factor by which one action raises capacity.")
    capacity_limit: float = Field(4, ge=_CAPACITY[0], le=_CAPACITY[1], description="Largest automatic capacity factor.")

    tau: float | None = Field(None, ge=_TAU[0], le=_TAU[1], description="Standing temperature of every layer.")
    bias_file: UserPath | None = Field(None, description="Standing bias, from `rebalance --save-bias`.")
    cooldown: bool = Field(False, description="Standing cool-down of every layer.")
    force: bool = Field(False, description="As `rebalance --force`, for the three standing values above.")
