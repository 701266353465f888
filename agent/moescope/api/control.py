"""The routes under /api/v1/control."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from moescope.errors import MoescopeError
from moescope.routing.actions import ACTIONS, ROUTER_ACTIONS, check_range

MAX_TTL_SECONDS = 30 * 86400
MAX_WAIT_SECONDS = 3600
LEASE_SECONDS = 15  # by default: long enough for an agent that is briefly starved of CPU
_MAX_LETTERS = 500  # of an author's name and reason, which every journal entry repeats

# A job is "sampling" during a dry run, "pending" until every rank has the change, and then "measuring" its effect.
JobState = Literal["sampling", "pending", "measuring", "done", "failed"]


@dataclass(frozen=True)
class Author:
    """Who asks for a change, by their own word, and why."""

    by: str = ""
    reason: str = ""

    def check(self) -> None:
        if not all(text.isprintable() and len(text) <= _MAX_LETTERS for text in (self.by, self.reason)):
            raise MoescopeError(f"--reason must be one line of at most {_MAX_LETTERS} characters")

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.by and f"by {self.by}", self.reason)))


NOBODY = Author()  # for the config and the controller


@dataclass(frozen=True)
class Request:
    """What a person asks for with `rebalance`. Its fields are the command's options, and `ttl` is in seconds."""

    __pydantic_config__ = {"extra": "forbid", "strict": True}  # noqa: RUF012

    tau: float | Literal["auto"] | None = None
    bias: float | None = None  # the bound to fit one within
    bias_document: dict[str, Any] | None = None  # the contents of a bias file
    cooldown: bool | None = None
    cache_size: int | None = None
    capacity_factor: float | None = None
    paused: bool | None = None
    reset: bool = False
    layers: list[int] | None = None
    ttl: float | None = None
    dry_run: bool = False
    force: bool = False

    @property
    def actions(self) -> list[str]:
        given = vars(self) | {"bias": self.bias if self.bias_document is None else True}
        return [name for name in ACTIONS if given[name] is not None]

    def check(self) -> None:
        """Refuses what is wrong for any engine."""
        for name, action in ACTIONS.items():
            if (value := getattr(self, name)) not in (None, "auto"):
                action.check(value)
        if self.ttl is not None:
            check_range("ttl", self.ttl, 1, MAX_TTL_SECONDS, " seconds")
        actions = set(self.actions)
        if self.reset == bool(actions) or (self.reset and (self.dry_run or self.ttl)):
            raise MoescopeError("give something to change, or else --reset alone")
        if self.bias is not None and self.bias_document is not None:
            raise MoescopeError("give --bias or --load-bias, not both")
        if self.layers is not None and not (actions and actions <= set(ROUTER_ACTIONS)):
            raise MoescopeError("--layers goes only with --tau, a bias and --cooldown")
        if self.dry_run and actions & {"capacity_factor", "paused"}:
            raise MoescopeError("--dry-run predicts only --tau, a bias, --cooldown and --cache-size")


@dataclass(frozen=True)
class JobStatus:
    id: str
    state: JobState
    error: str
    lines: list[str]  # for the person who asked; the list only grows
    figures: dict[str, dict[str, float]]  # by column, then by signal
    waiting: str = ""  # while "sampling" or "pending": what has changed so far, and what the job waits for


@dataclass(frozen=True)
class InForce:
    """A change that ranks say they apply."""

    action: str
    text: str
    source: str  # "manual", "config", "automatic", "another pod" or "unknown"
    expires_in: int | None  # seconds
    ranks: list[str] = field(default_factory=list)  # the instances that apply it


@dataclass(frozen=True)
class Recommendation:
    action: str
    condition: str
    text: str
    command: str


@dataclass(frozen=True)
class JournalEntry:
    time: float  # Unix
    model: str = field(default="", kw_only=True)  # Release 0.1.0 leaves the labels out of its answers.
    engine: str = field(default="", kw_only=True)
    action: str
    source: str  # "manual", "automatic", "config" or "peer"
    outcome: str
    text: str
    by: str = ""  # of a person's change
    reason: str = ""


@dataclass(frozen=True)
class EngineControl:
    model: str = ""  # Release 0.1.0 leaves the labels out of /api/v1/status.
    engine: str = ""
    _: KW_ONLY
    frozen: bool
    auto: list[str]
    in_force: list[InForce]
    pending: str | None
    recommendations: list[Recommendation]
    journal: list[JournalEntry]  # the newest first
    refusals: dict[str, str]  # why the engine cannot do an action


@dataclass(frozen=True)
class ControlStatus:
    frozen: bool
    engines: list[EngineControl]
