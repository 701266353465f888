"""Why a check did not run."""

from collections.abc import Iterator
from contextlib import contextmanager

from moescope.errors import MoescopeError


class NotReady(MoescopeError):
    """The engine is starting, draining, paused or asleep, so nothing was sent to its model."""


class Unresponsive(NotReady):
    """The engine's server does not say that it is well. That is as it should be only while it starts or drains."""


class Mendable(MoescopeError):
    """The user can put it right."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


@contextmanager
def mendable(remedy: str) -> Iterator[None]:
    try:
        yield
    except MoescopeError as error:
        raise Mendable(str(error), remedy) from None
