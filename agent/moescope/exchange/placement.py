"""How the agent tells an engine where its experts are to be. Rank 0 reads the order, and brings it to the others."""

import math
from dataclasses import dataclass
from pathlib import Path

from moescope.exchange.folder import Folder
from moescope.exchange.frames import BadFrame, read_frame, write_frame
from moescope.exchange.users import AGENT_UID, check_only_agent_writes
from moescope.routing.steps import Array


@dataclass(frozen=True, eq=False)
class PlacementOrder:
    """While one with a `source` is in force, the engine's own policy moves no expert."""

    id: str
    source: str = ""  # "manual" or "automatic"; without one, the engine's own policy takes over again
    slots: Array | None = None  # [L, slots] to move the experts to; None leaves them where they are
    until: float = math.inf  # time.monotonic() at which it lapses, even if the agent has died


def order_path(folder: Folder, instance: str) -> Path:
    """It has the name of rank 0's instance, so that no order reaches an engine that it was not planned for."""
    return folder.agent / f"{instance}.placement"


def write_order(path: Path, order: PlacementOrder) -> None:
    header = {"id": order.id, "source": order.source, "until": order.until if math.isfinite(order.until) else None}
    write_frame(path, header, {} if order.slots is None else {"slots": order.slots})


def read_order(path: Path) -> PlacementOrder:
    """Raises OSError or BadFrame."""
    check_only_agent_writes(path)
    header, arrays = read_frame(path, AGENT_UID)
    try:
        until = math.inf if header["until"] is None else float(header["until"])
        return PlacementOrder(str(header["id"]), str(header["source"]), arrays.get("slots"), until)
    except (KeyError, TypeError, ValueError) as error:
        raise BadFrame(f"the agent's order is malformed: {error!r}") from None
