import numpy as np
import pytest

from moescope.routing.agreement import LAYERS, TokenTable
from tests.support.traffic import Router

ROUTER = Router(LAYERS, 32, 8)
PROSE = ROUTER.traffic(4096)


def agreement(table, stream, size=256, **options):
    parts = [stream[at : at + size] for at in range(0, len(stream), size)]
    compared, kept = np.concatenate([table.compare(part.inputs, part.ids, **options) for part in parts], axis=1)
    return kept.sum() / compared.sum() if compared.any() else None


@pytest.mark.parametrize("size", [1, 100, 4096])
def test_tokens_keep_their_experts_in_other_traffic_and_lose_them_in_another_model(size):
    table = TokenTable(LAYERS, 8)
    agreement(table, PROSE, size)
    assert agreement(table, ROUTER.traffic(4096, kind=1), size) > 0.9
    assert agreement(table, PROSE.routed((PROSE.ids + 1) % 32), size) < 0.5


def test_a_fault_is_not_learned_however_long_it_lasts():
    table = TokenTable(LAYERS, 8)
    agreement(table, PROSE)
    stream = ROUTER.traffic(20_000)
    stream = stream.routed((stream.ids + 1) % 32)
    assert agreement(table, stream) < 0.5
    assert agreement(table, stream) < 0.5


def test_nothing_is_noted_without_learning_or_from_rows_without_a_route():
    assert agreement(TokenTable(LAYERS, 8), PROSE, learn=False) is None
    assert agreement(TokenTable(LAYERS, 8), PROSE.routed(PROSE.ids * 0 - 1)) is None
