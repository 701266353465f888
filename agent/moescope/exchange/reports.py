"""What a rank says about itself, beside its counts. The field names are part of the folder's format."""

from dataclasses import dataclass, field

Table = list[list[float | None]]  # [candidates, L], None where a layer had no sample


@dataclass(frozen=True)
class Usage:
    """Of the rank's process and of its container. None is unknown, or unlimited."""

    cpu_seconds: float
    resident_bytes: int | None = None
    cgroup_bytes: int | None = None
    cgroup_limit_bytes: int | None = None
    cgroup_limit_cores: float | None = None


@dataclass(frozen=True)
class Unseen:
    """Layers whose routing bypasses the hook."""

    layers: tuple[int, ...]
    remedy: str


@dataclass(frozen=True)
class Recomputed:
    """Layers whose kernel routes by itself, so that their routes are worked out again from their logits."""

    layers: tuple[int, ...]
    sampled_at: float | None = None  # time.monotonic() of the latest step that was too large, and was sampled


@dataclass(frozen=True)
class CacheStatus:
    size: int  # resident experts per layer
    maximum: int
    slot_bytes: int  # of one expert in every layer
    free_bytes: int  # on the device that has the least room for more of them
    flag: str = ""  # for an engine's own cache, which moescope neither resizes nor times: what sets its size


@dataclass(frozen=True)
class TuningReport:
    """The tuning that the rank applies. It is the only source for what the agent shows as in force."""

    orders: str  # the id of the last schedule that it was given
    digest: str  # of the tuning
    actions: tuple[str, ...]  # those that are not neutral
    step: int | None  # the first that ran after that schedule arrived, where the engine numbers them
    error: str  # why that schedule left the tuning as it was
    problem: str  # why the schedule's file is being ignored
    refusals: dict[str, str]  # why this rank cannot do an action, or a "dry_run"
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # each action's lowest and highest value
    address: str = ""  # of the schedule that it follows
    reads_schedule: bool = False  # its replica reads that from this folder, wherever rank 0 runs


@dataclass(frozen=True)
class BalancerReport:
    """The placement order that the rank follows. Only an engine that can move its experts reports it."""

    refusal: str = ""  # why it can follow none
    nodes: int = 1
    groups: int = 1  # the router's
    order: str = ""  # the id of the one in force
    source: str = ""  # of that order; empty while the engine's own policy places the experts
    moving: bool = False  # the experts have yet to arrive where it has them
    step: int = 0  # of the balancer, at which it came into force
    failed: str = ""  # the id of the last order that could not be followed
    error: str = ""  # why not
    problem: str = ""  # why the order's file is being ignored


@dataclass(frozen=True)
class DryRunReport:
    """A routing.tuning.Forecast of the rank's own layers, or why there is none."""

    id: str
    error: str = ""
    layers: tuple[int, ...] = ()
    tokens: list[int] = field(default_factory=list)
    elbi: Table = field(default_factory=list)
    entropy: Table = field(default_factory=list)
    moved: Table = field(default_factory=list)


@dataclass(frozen=True)
class Api:
    """Where the engine's HTTP server listens."""

    host: str
    port: int
    tls: bool = False


@dataclass(frozen=True)
class Checkable:
    """What the agent needs in order to check the model. A rank reports it once it has warmed up."""

    api: Api | None
    precision: str  # of the activations
    refusal: str = ""  # why no check may be sent to this engine
    replica: int = 0  # of those that schedule requests apart
    route: int | None = None  # the number by which the API reaches that replica, if it has several
    group: int = 0  # ranks of one group share a copy of the experts
    device: int | None = None  # this rank's in the placement
    speculative: bool = False
    room_for_loss: bool = True  # the device has memory to spare for a prompt's log-probabilities
    reloads: int = 0  # of weights
    routes: int = 1  # replicas that the API reaches, on this machine or others


@dataclass(frozen=True)
class Pace:
    """The medians of a rank's latest steps of one size."""

    steps: int
    tokens: int
    context: int  # the tokens that the step's requests hold, summed; 0 if that is not known
    seconds: float
    at: float  # time.monotonic() of their starts

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError("a pace is of steps that have tokens")

    @staticmethod
    def size_of(tokens: int) -> int:
        """Steps are of one size if their tokens lie between the same powers of two."""
        return tokens.bit_length()

    @property
    def size(self) -> int:
        return self.size_of(self.tokens)


@dataclass(frozen=True)
class Progress:
    """How a rank's steps advance. Every rank reports it, but follows no step while it is paused or has failed."""

    entered: int = 0  # steps
    finished: int = 0  # those that have ended on the device, or have raised
    since: float | None = None  # time.monotonic() at which the step in progress began; None between steps
    tokens: int = 0  # of that step
    compiled_at: float | None = None  # the last heartbeat at which a long step was compiling
    paused: bool = False
    closed: bool = False  # This is its last heartbeat. A rank that has ended without one was killed, or has crashed.
    hardware: str = ""  # ranks are compared only on the same
    pid: int = 0
    step_buckets: tuple[int, ...] = ()  # steps by duration, as in a tally; checks are left out
    step_seconds: float = 0.0
    paces: tuple[Pace, ...] = ()
    expert_paces: tuple[Pace, ...] = ()  # of one layer's experts, where a replica's ranks have the same work in them


@dataclass
class Reports:
    """Any thread may set a field, and the next heartbeat carries it."""

    process: Usage | None = None
    error: str | None = None  # why recording has stopped
    unseen: Unseen | None = None
    recomputed: Recomputed | None = None
    unavailable: dict[str, str] = field(default_factory=dict)  # why an optional part, such as "placement", is off
    note: str | None = None  # a sentence for the page
    steering: TuningReport | None = None
    forecast: DryRunReport | None = None
    balancer: BalancerReport | None = None
    cache: CacheStatus | None = None
    capacity_factor: float | None = None
    checkable: Checkable | None = None
    progress: Progress | None = None
