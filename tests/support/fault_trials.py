"""Puts a fault between two stretches of healthy routing, and notes when it is seen and when it has resolved."""

from dataclasses import dataclass

from tests.support.traffic import coldest_first, collapsed, cycled, heated, history, silenced

LIMIT = 4096  # tokens, both to see a fault and to resolve it
HEALTHY = 4096

COLLAPSE, COLLAPSE_ONE, COLLAPSE_COLD = "Collapse, all layers", "Collapse, one layer", "Collapse, from the start"
DEAD, HOT = "A quarter of one layer's experts silent", "70% of tokens on one cold expert"
FAULTS = (COLLAPSE, COLLAPSE_ONE, COLLAPSE_COLD, DEAD, HOT)


@dataclass(frozen=True)
class Trial:
    seen_after: int | None  # tokens from the start of the fault to a verdict that names its layer
    lasted: bool  # it held without a gap until the fault ended
    resolved_after: int  # tokens from the end of the fault until no warning holds
    early: bool  # there was a warning before the fault

    @property
    def passed(self):
        seen = self.seen_after is not None and self.seen_after <= LIMIT
        return seen and self.lasted and self.resolved_after <= LIMIT and not self.early


def trial(stream, fault, random, block=256, length=5000):
    """The layer, the experts and the token where the fault starts are random."""
    start = 0 if fault == COLLAPSE_COLD else HEALTHY + random.integers(512)
    end, experts, layer = start + length, stream.experts, random.integers(stream.ids.shape[1])
    whole = cycled(stream, end + LIMIT + block, random.integers(len(stream)))
    before, during = whole[:start], whole[start:end]
    if fault == DEAD:
        silent = random.permutation(experts)[: experts // 4]
        condition, during = "dead_experts", silenced(during, layer, silent, random, evenly=random.random() < 0.5)
    elif fault == HOT:
        cold = coldest_first(before, layer)[random.integers(experts // 4)]
        condition, during = "hot_expert", heated(during, layer, cold, random)
    else:
        condition, during = "router_collapse", collapsed(during, layer if fault == COLLAPSE_ONE else slice(None))
    found = history(before + during + whole[end:], block)
    held = [at for at, verdict in found if verdict.condition == condition and layer in verdict.layers and at <= end]
    return Trial(
        held[0] - start if held else None,
        bool(held) and held == list(range(held[0], end + 1, block)),
        max(found[-1][0] + block - end, 0) if found else 0,
        bool(found) and found[0][0] <= start,
    )
