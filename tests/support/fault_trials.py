"""Puts a fault between two stretches of healthy routing, and notes when it is seen, dated and resolved."""

from dataclasses import dataclass

from tests.support.traffic import (
    coldest_first,
    collapsed,
    cycled,
    heated,
    history,
    joined,
    silenced,
    with_nan,
)

LIMIT = 4096  # tokens, both to see a fault and to resolve it
HEALTHY = 4096
KIND_TOKENS = 2048  # between changes of traffic

COLLAPSE, COLLAPSE_ONE, COLLAPSE_COLD = "Collapse, all layers", "Collapse, one layer", "Collapse, from the start"
NAN, DEAD, HOT = "NaN, one layer", "A quarter of one layer's experts silent", "70% of tokens on one cold expert"
FAULTS = (COLLAPSE, COLLAPSE_ONE, COLLAPSE_COLD, NAN, DEAD, HOT)


@dataclass(frozen=True)
class Trial:
    seen_after: int | None  # tokens from the start of the fault to a verdict that names its layer
    misdated_by: int | None  # tokens between its start and the one that the verdict gives
    lasted: bool  # it held without a gap until the fault ended
    resolved_after: int  # tokens from the end of the fault until no warning holds
    early: bool  # there was a warning before the fault

    @property
    def found(self):
        return self.seen_after is not None and self.seen_after <= LIMIT and not self.early

    @property
    def passed(self):
        return self.found and self.lasted and self.resolved_after <= LIMIT


def faults_of(stream):
    """A trace without logits cannot show NaN."""
    return [fault for fault in FAULTS if fault != NAN or stream.entropy is not None]


def changing(streams, random, tokens=16384):
    """Traffic whose kind changes every KIND_TOKENS."""
    kinds = random.integers(1, len(streams), size=tokens // KIND_TOKENS).cumsum() % len(streams)
    return joined([cycled(streams[kind], KIND_TOKENS, 512 * random.integers(8)) for kind in kinds])


def trial(stream, fault, random, block=64, length=5000, after=LIMIT):
    """The layer, the experts and the token where the fault starts are random."""
    start = 0 if fault == COLLAPSE_COLD else HEALTHY + int(random.integers(KIND_TOKENS))
    end, experts, layer = start + length, stream.experts, random.integers(stream.ids.shape[1])
    whole = cycled(stream, end + after + block)
    before, during = whole[:start], whole[start:end]
    if fault == DEAD:
        silent = random.permutation(experts)[: experts // 4]
        condition, during = "dead_experts", silenced(during, layer, silent, random, evenly=random.random() < 0.5)
    elif fault == HOT:
        cold = coldest_first(before, layer)[random.integers(experts // 4)]
        condition, during = "hot_expert", heated(during, layer, cold, random)
    elif fault == NAN:
        condition, during = "nonfinite_logits", with_nan(during, layer)
    else:
        condition, during = "router_collapse", collapsed(during, layer if fault == COLLAPSE_ONE else slice(None))
    found = history(before + during + whole[end:], block)
    held = {at: own for at, own in found if own.condition == condition and layer in own.layers and at <= end}
    first = min(held, default=None)
    return Trial(
        first and first - start,
        first and abs(held[first].tokens[0] - start),
        bool(held) and list(held) == list(range(first, end + 1, block)),
        max(found[-1][0] + block - end, 0) if found else 0,
        bool(found) and found[0][0] <= start,
    )
