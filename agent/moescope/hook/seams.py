"""A seam is a name inside an engine that a plugin wraps or reads. Each is checked before anything is patched."""

import importlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


class MissingSeam(LookupError):
    pass


@dataclass(frozen=True)
class Target:
    """A seam, as this release of the engine has it."""

    path: str  # dotted, from the package down
    owner: Any  # the module or class that holds it
    name: str
    positions: Mapping[str, int]  # of the parameters that can be given by position, counting `self`

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name)

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], default: Any = None) -> Any:
        """Reads one argument of a call, so that a wrapper can take `*args, **kwargs` and pass them on untouched."""
        at = self.positions.get(name, len(args))
        return args[at] if at < len(args) else kwargs.get(name, default)

    def replaced(self, name: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The same call with another value for one argument, given in the way that the caller gave it."""
        at = self.positions.get(name, len(args))
        return ((*args[:at], value, *args[at + 1 :]), kwargs) if at < len(args) else (args, kwargs | {name: value})


class Seam:
    def __init__(self, *places: str, takes: Sequence[str] = (), fields: Sequence[str] = ()) -> None:
        """`places` are "module:Class.name", one for each place that some release keeps it in; the first found wins.

        `takes` are the parameters that moescope reads or gives. `fields` are the attributes that it reads from a
        class's instances; those exist only at run time, so here only the tests check them, against the source.
        """
        self.places, self.takes, self.fields = places, tuple(takes), tuple(fields)

    @cached_property
    def target(self) -> Target:
        """Raises MissingSeam."""
        reasons = []
        for place in self.places:
            module, _, names = place.partition(":")
            *classes, name = names.split(".")
            try:
                owner = importlib.import_module(module)
                for each in classes:
                    owner = getattr(owner, each)
                value = getattr(owner, name)
                parameters = inspect.signature(value).parameters if self.takes else {}
            except Exception:  # Importing an engine's module can raise anything.
                reasons.append(f"it has no {names}")
                continue
            if missing := [each for each in self.takes if each not in parameters]:
                reasons.append(f"its {names} does not take {', '.join(missing)}")
                continue
            by_position = (each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD)
            return Target(f"{module}.{names}", owner, name, {each: at for at, each in enumerate(by_position)})
        raise MissingSeam(reasons[0])

    @property
    def exists(self) -> bool:
        return not missing([self])


def missing(seams: Iterable[Seam]) -> str:
    """Why the seams cannot be used in this release, or else nothing."""
    try:
        for seam in seams:
            _ = seam.target
    except MissingSeam as error:
        return str(error)
    return ""
