"""What a rank publishes, and how that is laid out in frames. `decoding` reads them back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from moescope.exchange.frames import Frame
from moescope.exchange.reports import Reports
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.steps import Array, Steps
from moescope.routing.tally import Tally

MAX_LABEL = 256


@dataclass(frozen=True)
class Identity:
    """Who a rank is. A rank records only the tokens that it owns, so ranks merge by addition."""

    model: Model  # the layers that this rank holds
    kind: str  # "transformers", "vllm", "sglang", "deepspeed" or "replay"
    engine: str  # the `engine` label, shared by all ranks of one engine in every pod
    version: str = ""  # the engine's
    rank: int = 0
    ranks: int = 1  # of the whole engine; an agent that sees fewer has a partial view
    home: int | None = None  # the device of the placement that this rank's tokens sit on, if there is just one
    gpus: tuple[str, ...] = ()  # NVML's UUIDs
    replica: int = 0  # the same for ranks that run the same batches
    lockstep: int = 0  # the same for ranks that wait for each other in every step

    @property
    def key(self) -> "EngineKey":
        return self.model.name, self.engine, self.model.experts


EngineKey = tuple[str, str, int]  # model, engine and experts: ranks that agree on these are one engine


@dataclass(frozen=True)
class RankHeader:
    """The part of a rank's state that is stored as JSON."""

    instance: str  # random, and new with every start
    identity: Identity
    started: float  # time.monotonic(), which the containers of one machine share
    beat: float  # the same clock, at publishing
    batches: tuple[int, int]  # the range of batch numbers that are in the folder
    reports: Reports


@dataclass(frozen=True)
class RankState(RankHeader):
    totals: Tally = field(kw_only=True)  # since the start
    placement: Placement | None = None

    def frame(self) -> Frame:
        header = {name: getattr(self, name) for name in RankHeader.__annotations__}
        if self.placement is None:
            return header | {"devices": None}, vars(self.totals)
        return header | {"devices": self.placement.devices}, vars(self.totals) | {"slots": self.placement.narrow_slots}


@dataclass(frozen=True)
class Batch:
    """The steps that a rank finished between two heartbeats."""

    steps: Steps
    beat: float
    device_routes: Array | None = None  # [L, D], summed over the steps, under the placement of their time
    passes: Sequence[tuple[int, float]] | None = None  # each step's number on its rank, and time.monotonic() at its end

    def frame(self) -> Frame:
        routes = {} if self.device_routes is None else {"device_routes": self.device_routes}
        return {"beat": self.beat, "passes": self.passes}, self.steps.arrays() | routes


def as_label(text: object) -> str:
    """Valid Unicode of a bounded length. A path need be neither."""
    return str(text)[:MAX_LABEL].encode(errors="replace").decode()
