"""What a check says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Diagnosis:
    level: Literal["ok", "note", "fault"]  # only a fault keeps something from showing up
    topic: str
    text: str
    remedy: str = ""
