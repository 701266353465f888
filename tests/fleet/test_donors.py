"""Which peer an item is taken from."""

from dataclasses import replace

import pytest

from moescope.api.fleet import Card, EngineCard, Origin
from moescope.fleet.donors import choose, donors_in

OWN = EngineCard("m", "vllm", "shape", "new", "new", True, [], False, 0, [], False, "", {}, [])
OURS = Origin("ours", 10)


def peer(age, origin="theirs", accepted=None, id="other", **fields):
    offers = {"baseline": Origin(origin, age, accepted)}
    return Card(id, "host", False, [replace(OWN, **{"sound": True, "checkpoint": "old", "offers": offers} | fields)])


def chosen(*cards, ours=OURS, **own):
    own = replace(OWN, **own)
    donors = donors_in({str(number): (card, 0) for number, card in enumerate(cards)}, "self", own)
    donor = choose("baseline", ours, own, list(donors))
    return donor and int(donor.url)


@pytest.mark.parametrize(
    "card",
    [
        peer(99, sound=False),
        peer(99, model="n"),
        peer(99, shape="x"),
        peer(99, id="self"),
        peer(99, offers={}),
        peer(9),
    ],
    ids=["suspect", "another model", "another shape", "itself", "has none", "younger"],
)
def test_nothing_is_taken_from_such_a_peer(card):
    assert (chosen(card), chosen(card, peer(11, "third"))) == (None, 1)


def test_an_old_revision_prevails_over_a_lone_canary_of_our_own_checkpoint():
    assert chosen(peer(20, "canary", checkpoint="new"), peer(99)) == 1


def test_of_one_origin_a_pinned_baseline_comes_first_and_then_our_own_checkpoint():
    assert chosen(peer(99), peer(98, checkpoint="new"), peer(97, pinned=True)) == 2
    assert chosen(peer(99), peer(98, checkpoint="new")) == 1


def test_an_item_is_not_taken_twice_from_one_origin_unless_it_was_lost():
    assert (chosen(peer(11, "ours"), offers={"baseline": OURS}), chosen(peer(11, "ours"))) == (None, 0)


def test_a_checkpoint_that_a_person_has_accepted_stays_so_and_clears_its_other_pods():
    accepted, have = peer(10, "ours", "new", checkpoint="new"), {"offers": {"baseline": OURS}}
    assert chosen(peer(99), ours=Origin("ours", 10, "new")) is None
    assert (chosen(accepted, harmed=True, **have), chosen(accepted, **have)) == (0, None)
    assert chosen(peer(99), accepted) == 1
