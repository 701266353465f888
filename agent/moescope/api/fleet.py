"""The routes under /api/v1/fleet: what peers tell each other, and what `--all` asks and gets."""

from dataclasses import dataclass, field
from typing import Literal

from moescope.api.control import MAX_WAIT_SECONDS, Author, Request
from moescope.api.state import State
from moescope.errors import MoescopeError
from moescope.routing.actions import check_range

# What a new pod takes from a peer: the reference check, the baseline, and whether a person has frozen automation.
Item = Literal["reference", "baseline", "freeze"]

# These conditions make a model slower. They say nothing against its reference, its baseline or its revision.
ABOUT_SPEED = ("device_imbalance", "cross_device_share", "overflow", "cache_misses", "slow_rank")


@dataclass(frozen=True)
class Origin:
    """The agent that first had an item, before it was handed from pod to pod. The oldest origin prevails."""

    id: str
    age_seconds: float
    accepted: str | None = None  # the checkpoint that a person has accepted with `moescope baseline reset`


@dataclass(frozen=True)
class EngineCard:
    """One engine, in a few hundred bytes."""

    model: str
    engine: str
    shape: str  # a digest of its layers, experts and top-k
    checkpoint: str
    routers: str  # their fingerprint
    running: bool
    conditions: list[str]  # that are a warning or critical, worst first
    harmed: bool  # one of them says that it computes or routes wrongly
    tokens_per_second: float
    in_force: list[str]
    pending: bool  # a rank has yet to take up a change
    unsteerable: str  # why this agent can change nothing in it
    refusals: dict[str, str]  # why it cannot do an action
    decisions: list[float]  # their stamps
    status: State = "learning"
    check: str | None = None  # the latest verdict
    sound: bool = False  # others may take from it
    offers: dict[Item, Origin] = field(default_factory=dict)
    inherited: list[Item] = field(default_factory=list)  # the items that have come from peers
    pinned: bool = False  # a person has pinned its baseline


@dataclass(frozen=True)
class Card:
    id: str  # new whenever the agent starts
    host: str
    frozen: bool  # by a person, not by the config
    engines: list[EngineCard]
    others: dict[str, list[str]] = field(default_factory=dict)  # by model, the URLs of a few sound peers


@dataclass(frozen=True)
class Survey:
    """Every agent of the fleet, once, by its URL. The one that asked comes first."""

    cards: dict[str, Card]
    unreachable: dict[str, str]  # with the reason


@dataclass(frozen=True)
class Values:
    """A change as it goes from pod to pod, with nothing left to fit."""

    action: str
    text: str
    layers: list[int]  # of an action on the router
    values: list[float]  # one for each layer and, of a bias, each expert; or else just one


@dataclass(frozen=True)
class Decision:
    """What one `rebalance --all` has set for every pod of a model: a freeze or its end, a reset, or changes."""

    stamp: float  # later than that of any decision that the fleet had then
    author: Author
    frozen: bool | None = None
    reset: bool = False
    changes: list[Values] = field(default_factory=list)
    routers: list[str] = field(default_factory=list)  # the fingerprints of those that the changes were tried on
    until: float | None = None  # Unix time at which they lapse
    trial: str = ""  # the id under which they were tried


@dataclass(frozen=True)
class Decisions:
    __pydantic_config__ = {"allow_inf_nan": False}  # noqa: RUF012

    now: float  # Unix time of the sender, so that the pods' clocks need not agree
    decisions: list[Decision]


@dataclass(frozen=True)
class TrialRequest:
    """Changes that hold for `lease_seconds` at a time. The first pod gets the `request`, and the others its result."""

    id: str
    author: Author
    lease_seconds: float
    wait_seconds: float
    force: bool
    request: Request | None = None
    changes: list[Values] = field(default_factory=list)
    guarded: bool = True  # False if these routers have passed the dry run of a temperature in another pod


@dataclass(frozen=True)
class TrialStatus:
    state: Literal["trying", "passed", "idle", "failed"]  # An idle engine has not taken the changes up yet.
    text: str  # why it failed, or what it was judged by
    figures: dict[str, dict[str, float]]  # as of a job
    changes: list[Values]  # that the request came to, once the first pod has passed


@dataclass(frozen=True)
class FleetRequest:
    """What a person asks for with `rebalance --all`."""

    author: Author
    request: Request | None = None
    frozen: bool | None = None
    model: str | None = None
    wait_seconds: float = 15
    skip_unreachable: bool = False

    def check(self) -> None:
        """Refuses what is wrong for any fleet."""
        check_range("--wait", self.wait_seconds, 0, MAX_WAIT_SECONDS, " seconds")
        self.author.check()
        if self.request:
            self.request.check()
        elif self.frozen is None:
            raise MoescopeError("give something to change, or a freeze")
        if self.request and self.request.dry_run and self.frozen is not None:
            raise MoescopeError("--dry-run does not go with --freeze")


@dataclass(frozen=True)
class CommandStatus:
    id: str
    state: Literal["running", "done", "pending", "failed"]  # "pending" has ended, but not in every pod
    error: str
    lines: list[str]  # for the person who asked; the list only grows
    figures: dict[str, dict[str, float]]  # of the first pod
    pods: dict[str, str]  # what became of each that it has touched or missed
