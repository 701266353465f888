"""Which peer to take each item from. A pure decision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from moescope.api.fleet import Card, EngineCard, Item, Origin


@dataclass(frozen=True)
class Donor:
    """A sound engine of our model, in another pod."""

    url: str
    agent: Card
    engine: EngineCard
    heard: float  # Unix time of its answer. A slow one so counts as younger than it is, and never as older.


def donors_in(answers: Mapping[str, tuple[Card, float]], own_id: str, own: EngineCard) -> Iterator[Donor]:
    for url, (card, heard) in answers.items():
        for engine in card.engines:
            if card.id != own_id and engine.sound and (engine.model, engine.shape) == (own.model, own.shape):
                yield Donor(url, card, engine, heard)


def choose(item: Item, ours: Origin, own: EngineCard, donors: Sequence[Donor]) -> Donor | None:
    """Of those whose item prevails over ours: one that a person has vouched for, else one of the oldest origin."""
    offers = [(donor, offer) for donor in donors if (offer := donor.engine.offers.get(item))]
    offers = [(donor, offer) for donor, offer in offers if _prevails(offer, ours, own, item in own.offers)]
    if not offers:
        return None
    oldest = max(offers, key=lambda pair: pair[1].age_seconds)[1].id

    def merit(pair: tuple[Donor, Origin]) -> tuple[bool, ...]:
        donor, offer = pair
        by_hand = {"baseline": donor.engine.pinned, "freeze": donor.agent.frozen}.get(item, False)
        return offer.accepted == own.checkpoint, by_hand, offer.id == oldest, donor.engine.checkpoint == own.checkpoint

    return max(offers, key=merit)[0]


def _prevails(theirs: Origin, ours: Origin, own: EngineCard, have: bool) -> bool:
    if ours.accepted == own.checkpoint:
        return False
    if theirs.accepted == own.checkpoint and own.harmed:
        return True  # A person has said that this checkpoint is meant to be as it is.
    return not have if theirs.id == ours.id else theirs.age_seconds > ours.age_seconds
