import pytest

from moescope.control.jobs import Job
from moescope.control.recent import RecentWork
from moescope.errors import MoescopeError


def waiting(job):
    while True:
        yield "pending", ""


def test_the_oldest_work_is_cancelled_and_forgotten_once_there_is_too_much():
    recent = RecentWork(2, displaced="too many", unknown="not known")
    first, *later = (recent.add(Job(waiting)) for _ in range(3))
    assert (first.state, first.error) == ("failed", "too many")
    assert list(recent) == [recent.find(job.id) for job in later if job.running] == later
    with pytest.raises(MoescopeError, match="not known"):
        recent.find(first.id)
