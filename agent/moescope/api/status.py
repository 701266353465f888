"""What the page and the commands show. The server sends NaN as null, which always means "not known"."""

from dataclasses import dataclass, field
from typing import Literal

from moescope.api.check import CheckStatus
from moescope.api.control import EngineControl
from moescope.api.health import Health, Severity
from moescope.api.state import State
from moescope.exchange.reports import TuningReport, Unseen, Usage

Series = list[float | None]
# Which tokens a heatmap counts: the sliding window's, those since a fault began or ended, all of a finished replay, or
# those of a past moment, whose counts are kept only to about 2%.
Over = Literal["window", "latest", "replay", "past"]


@dataclass
class RankStatus:
    rank: int
    age_seconds: float
    gpus: tuple[str, ...]  # UUIDs
    process: Usage | None
    error: str | None  # why recording has stopped
    unseen: Unseen | None
    note: str | None
    steering: TuningReport | None = None
    instance: str = ""  # as in the `ranks` of a change in force


@dataclass
class EngineStatus:
    model: str
    engine: str
    kind: str
    version: str
    checkpoint: str
    layers: tuple[int, ...]
    experts: int
    top_k: int
    up: bool
    stale: bool
    partial: bool  # some ranks publish to other agents
    age_seconds: float
    ranks: list[RankStatus]
    window_tokens: float
    tokens_per_second: dict[str, float | None]  # by phase
    step_p95_seconds: dict[str, float | None]  # by phase
    activation_ratios: dict[str, float]
    overflow_kind: str  # "dropped" or "modelled"
    device_shares: Series
    balancedness: float | None
    mean: dict[str, float | None]  # of the layers, by measure
    by_layer: dict[str, Series]  # by measure
    health: Health
    control: EngineControl
    counting: dict[str, list[int]] = field(default_factory=dict)  # the layers by how their routes are known
    hook_notes: list[str] = field(default_factory=list)  # on recomputed layers, and on parts that are off
    check: CheckStatus | None = None  # None for an engine that is no server
    status: State = field(kw_only=True)
    status_text: str = field(kw_only=True)


@dataclass
class GpuStatus:
    index: int | None
    uuid: str | None
    name: str | None
    up: bool | None
    throttled: tuple[str, ...] | None = None  # the reasons
    utilisation: float | None = None
    memory_used: float | None = None  # bytes
    memory_total: float | None = None
    power: float | None = None  # watts
    temperature: float | None = None  # Celsius
    pcie: float | None = None  # traffic over capacity
    nvlink: float | None = None


@dataclass
class Status:
    version: str
    dir: str
    profile: str
    window_seconds: float
    problems: list[str]
    demo: dict[str, bool | str] | None
    engines: list[EngineStatus]
    gpus: list[GpuStatus]
    gpu_problem: str | None
    notes: list[str] = field(default_factory=list)  # about engines whose totals were dropped
    status: State = field(kw_only=True)  # the worst of its engines'
    time: float | None = None  # Unix, by the agent's clock
    age_seconds: float | None = None  # since the agent last read the exchange folder
    has_peers: bool = False


@dataclass
class Heatmap:
    layers: tuple[int, ...]
    counts: list[list[int]]  # [L, E]
    over: Over = "window"
    tokens: float | None = None
    times: list[float] | None = None  # Unix: from when and until when, of a past load
    by_layer: dict[str, Series] = field(default_factory=dict)  # the measures of this load, unless it is the window's
    baseline: list[Series] | None = None  # [L, E] its shares, if they were asked for and it is ready


@dataclass
class RecentTrends:
    ages: list[float]  # of each point, in seconds
    trends: dict[str, Series]  # by measure
    shares: list[Series | None] | None  # [points, E], if one layer was asked for
    seconds: list[float] = field(default_factory=list)  # before its age, that each point stands for
    time: float | None = None  # Unix, from which the ages count
    # In place of `shares`, if that was asked for: each point's in base64, one byte an expert, which indexes `levels`.
    packed: list[str | None] | None = None
    levels: list[float] | None = None


@dataclass
class Episode:
    """A time in which a condition held, or in which the engine was gone, stalled, paused or unseen."""

    name: str  # the condition, or that status
    severity: Severity
    began: float  # Unix
    ended: float | None
    layers: tuple[int, ...]
    summary: str


@dataclass
class Event:
    time: float  # Unix
    kind: Literal["engine", "agent", "action"]
    text: str


@dataclass
class EngineTimeline:
    episodes: list[Episode]
    events: list[Event]


@dataclass
class PlacementStatus:
    layers: tuple[int, ...]
    devices: int | None
    slots: list[list[int]] | None  # [L, slots] the logical expert in each, or -1 for none
    partial: bool
