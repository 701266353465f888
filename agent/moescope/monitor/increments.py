"""What an engine's ranks have added to their totals between two reads, which spares adding up their steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from moescope.exchange.reader import Update
from moescope.routing.model import Model
from moescope.routing.tally import Tally

_RECENT_SECONDS = 3.0  # After a longer gap on either side, only the steps themselves say when they were.


class Increments:
    def __init__(self, model: Model, totals: Callable[[], Tally]) -> None:
        self._layers, self._totals = model.layers, totals
        self._before: Tally | None = None
        self._beats: dict[str, float] = {}  # by instance, when the totals were those

    def take(self, now: float, updates: Sequence[Update]) -> Tally | None:
        """Call it after every read. It gives a sum only of recent steps, from several ranks that hold all layers.

        The steps of a single rank have an order, in which they are judged.
        """
        states, busy = [update.state for update in updates], sum(update.has_batches for update in updates)
        beats = {state.instance: state.beat for state in states}
        alike = all(own.identity.kind != "replay" and own.identity.model.layers == self._layers for own in states)
        if busy == 1 or not alike or beats.keys() != self._beats.keys():
            self._before, self._beats = None, beats
            return None
        if not busy:
            return None
        earlier, self._beats = self._beats, beats
        before, self._before = self._before, self._totals()
        gaps = (now - beat for instance, beat in earlier.items() if beat != beats[instance])
        if before is None or max(gaps, default=0) > _RECENT_SECONDS:
            return None
        # The totals keep a column for each device that any earlier placement had.
        devices = {state.placement.devices if state.placement else 0 for state in states}
        return self._before - before if devices == {self._before.device_routes.shape[1]} else None
