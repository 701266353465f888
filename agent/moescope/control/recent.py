"""The latest work of one kind, kept so that whoever has asked for it can follow it by its id."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from moescope.errors import MoescopeError


class Work(Protocol):
    id: str

    def cancel(self, why: str) -> None: ...


W = TypeVar("W", bound=Work)


class RecentWork(Generic[W]):
    def __init__(self, most: int, *, displaced: str, unknown: str) -> None:
        """`displaced` is why the oldest is cancelled beyond `most`, and `unknown` is the error of `find`."""
        self._most, self._displaced, self._unknown = most, displaced, unknown
        self._kept: deque[W] = deque()

    def __iter__(self) -> Iterator[W]:
        """Over a copy, so that the caller need hold no lock."""
        return iter(list(self._kept))

    def add(self, work: W) -> W:
        self._kept.append(work)
        if len(self._kept) > self._most:
            self._kept.popleft().cancel(self._displaced)
        return work

    def find(self, id: str) -> W:
        for work in self:
            if work.id == id:
                return work
        raise MoescopeError(self._unknown)
