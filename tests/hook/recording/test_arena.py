import pytest
import torch

from moescope.hook.recording import arena, host


@pytest.fixture(params=[False, True], ids=["at once", "queued"])
def small(request, monkeypatch):
    """An arena of 256 bytes. Without a GPU no memory can be pinned, and a queued copy is made at once."""
    buffer = host.buffer
    monkeypatch.setattr(host, "buffer", lambda *shape, pinned: buffer(*shape, pinned=False))
    monkeypatch.setattr(arena, "_BYTES", 256)
    return arena.Arena(queued=request.param)


def test_values_of_every_type_stay_whole_until_they_are_released(small):
    for turn in range(20):
        values = [torch.arange(3, dtype=torch.int32) - turn, torch.full((2, 2), 10**12 + turn), torch.rand(5, 2)[:, 0]]
        places = [small.copy(own, own.dtype) for own in values]
        assert [place.tolist() for place in places] == [own.tolist() for own in values]
        small.released = small.used


def test_bulky_values_leave_room_for_urgent_ones(small):
    values = torch.arange(16)
    assert [small.copy(values) is not None for _ in range(4)] == [True, True, True, False]
    assert [small.copy(values, urgent=True) is not None for _ in range(2)] == [True, False]
