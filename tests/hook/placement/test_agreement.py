"""Ranks act at one step or not at all, however their steps and their threads interleave."""

import random

import pytest
from torch.distributed import HashStore

from moescope.hook.placement.agreement import Agreement


def ranks_of(count):
    store = HashStore()
    return store, [Agreement(store, count) for _ in range(count)]


def test_all_ranks_act_at_the_proposed_step():
    _, ranks = ranks_of(3)
    ranks[0].propose("move", 2)
    for rank in ranks:
        rank.poll()
    assert [[rank.step() for rank in ranks] for _ in range(3)] == [[None] * 3, ["move"] * 3, [None] * 3]


def test_no_rank_acts_if_one_hears_of_it_too_late():
    _, (first, late) = ranks_of(2)
    first.propose("move", 1)
    assert late.step() is None
    late.poll()
    assert first.step() is None
    first.poll()
    assert (first.refused, first.open, late.open) == (1, False, False)


def test_a_rank_without_the_hook_is_noticed():
    first = Agreement(store := HashStore(), 2)
    assert not first.complete
    assert Agreement(store, 2).complete and first.complete


@pytest.mark.parametrize("seed", range(5))
def test_ranks_never_differ_whatever_the_order_of_events(seed):
    chance, (store, ranks) = random.Random(seed), ranks_of(4)
    acted, proposals = [{} for _ in ranks], 0
    for _ in range(6000):
        number = chance.randrange(len(ranks))
        rank = ranks[number]
        if chance.random() < 0.4:
            rank.poll()
            if number == 0 and not rank.open:
                rank.propose(proposals := proposals + 1, chance.randrange(1, 8))
        elif rank.steps < min(other.steps for other in ranks) + 3 and (subject := rank.step()):
            acted[number][rank.steps] = subject
    last = min(rank.steps for rank in ranks)
    first, *others = ({step: subject for step, subject in own.items() if step <= last} for own in acted)
    assert others == [first] * 3 and 10 < len(first) < proposals - 10
    assert not store.check(["0/proposal"])
