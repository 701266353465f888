"""The one declaration of each thing that can be changed in a running engine. Commands use it without NumPy."""

from dataclasses import dataclass

from moescope.errors import MoescopeError
from moescope.routing.model import MAX_EXPERTS


@dataclass(frozen=True)
class Action:
    name: str  # its field in a Tuning, in a request and in the metrics
    label: str  # formatted with `range` ("2 to 3") and `bound`, the largest value either way
    neutral: float | None  # None is the engine's own value
    limits: tuple[float, float] = (0, 1)
    router: bool = False  # it changes the router's logits, and has a value for each layer
    auto: str | None = None  # its name in `--auto`, if the controller can take it by itself
    neutral_label: str = ""  # where `label` would not do for the neutral value

    def check(self, value: float) -> None:
        check_range(self.name.replace("_", " "), value, *self.limits)

    def describe(self, low: float, high: float) -> str:
        """Words for values from `low` to `high`."""
        if self.neutral_label and low == high == self.neutral:
            return self.neutral_label
        ends = dict.fromkeys(f"{value:.{3 if self.router else 6}g}" for value in (low, high))
        return self.label.format(range=" to ".join(ends), bound=max(-low, high))


TAU = Action("tau", "tau {range}", 1, (0.1, 10), router=True, auto="tau")
# Its limits are those of its bound, in logits.
BIAS = Action("bias", "a bias within {bound:.3g}", 0, (0.001, 3), router=True, auto="bias", neutral_label="no bias")
COOLDOWN = Action("cooldown", "cool-down", False, router=True, neutral_label="no cool-down")
CACHE_SIZE = Action("cache_size", "cache size {range}", None, (1, MAX_EXPERTS), auto="cache")
CAPACITY_FACTOR = Action("capacity_factor", "capacity factor {range}", None, (0.1, 64), auto="capacity")
PAUSED = Action("paused", "the hook paused", False, neutral_label="the hook resumed")

ACTIONS = {action.name: action for action in (TAU, BIAS, COOLDOWN, CACHE_SIZE, CAPACITY_FACTOR, PAUSED)}
ROUTER_ACTIONS = tuple(name for name, action in ACTIONS.items() if action.router)


def check_range(what: str, value: float, low: float, high: float, unit: str = "") -> None:
    """Refuses NaN too."""
    if not low <= value <= high:
        raise MoescopeError(f"{what} must be from {low:g} to {high:.10g}{unit}, not {value}")
