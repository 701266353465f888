"""Every threshold behind a condition. docs/reference/conditions.md says how they are used."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Profile = Literal["adaptive", "fixed"]
FIXED_ONLY = ("gpu_memory", "elbi", "elbi_action", "entropy_nats", "peak_to_mean", "cross_device")


class ConditionSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    window_tokens: int = Field(2048, ge=256, le=1 << 20, description="Latest tokens of each layer that are judged.")
    confirm_tokens: int = Field(
        512, ge=0, le=1 << 30, description="Tokens that a warning, or any relief, must last for."
    )
    hysteresis: float = Field(0.1, ge=0, le=0.9, description="Share by which a limit eases while its condition holds.")
    baseline_tokens: int = Field(10_000_000, ge=2048, le=1 << 40, description="Tokens that the baseline remembers.")
    retest_seconds: float = Field(
        120, ge=0, le=86400, description="Seconds without traffic until the gateway route asks for some. 0 is never."
    )
    snapshots: int = Field(8, ge=0, le=1000, description="Snapshots of critical windows that are kept.")

    collapse_spread: float = Field(0.1, ge=0, le=1, description="Spread below which a layer has collapsed.")
    min_variety: int = Field(
        24, ge=0, le=512, description="Different tokens in 512 below which the input counts as repetitive."
    )
    nonfinite_share: float = Field(0.01, ge=0, le=1, description="Share of tokens with NaN or infinite logits.")
    entropy_shift: float = Field(0.5, gt=0, le=10, description="Shift in the log-odds of router entropy.")
    hot_gain: float = Field(0.25, gt=0, le=1, description="Share of all tokens that a hot expert has gained.")
    imbalance_loss: float = Field(0.4, gt=0, le=1, description="Share of its usual spread that a layer has lost.")
    contrast: float = Field(3, ge=1, le=100, description="Times that a fault must exceed what traffic has moved.")
    dead_evidence: float = Field(15, gt=0, le=1000, description="Log-odds, in nats, that silent experts are dead.")
    drift_bits: float = Field(0.03, gt=0, le=1, description="Drift, as the mean of layers, that is worth a note.")
    device_elbi: float = Field(0.7, ge=-10, le=1, description="Device ELBI that warns.")
    device_elbi_action: float = Field(0.65, ge=-10, le=1, description="Device ELBI that calls the controller.")
    cross_device_excess: float = Field(0.1, ge=0, le=1, description="Cross-device share beyond a random placement's.")
    overflow: float = Field(0.05, ge=0, le=1, description="Share of routes dropped; in `fixed`, also modelled.")
    cache_misses: float = Field(0.05, ge=0, le=1, description="Share of routes that miss the expert cache.")
    nvlink_utilization: float = Field(0.85, ge=0, le=1, description="Share of NVLink bandwidth, for the alert rules.")
    gpu_memory: float = Field(0.92, ge=0, le=1, description="`fixed`: share of GPU memory, for the alert rules.")

    elbi: float = Field(0.7, ge=-100, le=1, description="`fixed`: ELBI that warns.")
    elbi_action: float = Field(0.65, ge=-100, le=1, description="`fixed`: ELBI that calls the controller.")
    entropy_nats: float = Field(2.1, ge=0, le=10, description="`fixed`: router entropy below which a layer warns.")
    peak_to_mean: float = Field(3, ge=1, le=8192, description="`fixed`: times the mean load that makes an expert hot.")
    cross_device: float = Field(0.4, ge=0, le=1, description="`fixed`: cross-device share that warns.")
