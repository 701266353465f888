"""Temperature, cool-down and a selection-only bias, around any engine's own router."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from moescope.hook.recording.entropy import LOG_SCORES
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.model import Model
from moescope.routing.tuning import Tuning

# The engine's own router, called outside any graph: (row, float32 logits [R, E]) -> weights [R, k], logical ids [R, k].
Select = Callable[[int, Tensor], tuple[Tensor, Tensor]]

COOL_STD = 2.0
COOL_LIMIT = 5.0

# How a router's weights follow from the scores: normalised over the chosen experts or all, raw, or not at all.
WEIGHTINGS = ("chosen", "all", "raw", "constant")


def armed() -> tuple[str, ...]:
    """The actions that MOESCOPE_STEERING compiles in: all with 1, or those listed, as in "tau,bias"."""
    names = os.environ.get("MOESCOPE_STEERING", "").lower().replace(" ", "").split(",")
    return tuple(action for action in ROUTER_ACTIONS if {action, "1", "true"} & set(names))


class Steering:
    """Applies the router actions of one rank's tuning. Around the router's call, in each layer:

        tempered, biased = steering.shape(row, logits)
        weights, ids = router(biased)
        weights = steering.reweigh(row, weights, ids, tempered, biased)

    Record `tempered` as the logits. With a neutral tuning every value keeps its bits.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        select: Select,
        actions: Collection[str] = ROUTER_ACTIONS,
        *,
        graphs: bool = True,
    ) -> None:
        """With `graphs`, make it before any is captured: the kernels of `actions` then always run, on fixed buffers.

        Without, a layer runs only what is not neutral.
        """
        self.model = model
        self.actions = tuple(actions)
        self._select = select
        self._graphs = graphs
        with torch.inference_mode(False):  # They are written in and out of that mode.
            self._buffers = [torch.from_numpy(array).to(device) for array in Tuning().dense(model)]
        self._tau, self._bias, self._cooldown = (list(buffer.unbind()) for buffer in self._buffers)
        self._weightings: dict[int, str | None] = {}
        self.running: list[tuple[str, ...]] = [()] * len(model.layers)  # the actions whose kernels each layer runs
        if graphs:
            for row in range(len(model.layers)):
                biased = "bias" in actions and self.weighting(row)
                self.running[row] = tuple(action for action in actions if biased or action != "bias")

    def shape(self, row: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that give the weights, and the biased ones that select the experts. [T, E] -> [T, E], [T, E]"""
        running = self.running[row]
        if not running:
            return logits, logits
        buffers = (("tau", self._tau), ("bias", self._bias), ("cooldown", self._cooldown))
        return shaped(logits, *(rows[row].to(logits.device) if name in running else None for name, rows in buffers))

    def reweigh(self, row: int, weights: Tensor, ids: Tensor, tempered: Tensor, biased: Tensor) -> Tensor:
        """The weights [T, k] that the logical `ids` [T, k] would have had without the bias."""
        if "bias" not in self.running[row]:
            return weights
        return unbiased(weights, ids, tempered, biased, self.model.scoring, self._weightings[row] or "constant")

    def weighting(self, row: int) -> str | None:
        if row not in self._weightings:
            self._weightings[row] = find_weighting(self._select, row, self.model, self._buffers[0].device)
        return self._weightings[row]

    def prepare(self, tuning: Tuning) -> Callable[[], None]:
        """Checks the tuning, and returns the call that puts it in force."""
        arrays = tau, bias, cooldown = tuning.dense(self.model)
        used = zip(tau != 1, abs(bias).max(axis=1) > 0, cooldown, strict=True)
        running = [tuple(name for name, on in zip(ROUTER_ACTIONS, flags, strict=True) if on) for flags in used]
        for row, names in enumerate(running):
            if "bias" in names and self.weighting(row) is None:
                layer = self.model.layers[row]
                raise ValueError(f"layer {layer}'s router has weights that cannot be kept free of a bias")

        def commit() -> None:
            for buffer, array in zip(self._buffers, arrays, strict=True):
                buffer.copy_(torch.from_numpy(array), non_blocking=True)  # In stream order, after the steps queued.
            if not self._graphs:
                self.running[:] = running

        return commit


def shaped(logits: Tensor, tau: Tensor | None, bias: Tensor | None, cooldown: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `Steering.shape`, with values that broadcast against the logits."""
    values = logits if logits.dtype == torch.float64 else logits.float()
    if cooldown is not None:
        std, mean = torch.std_mean(values, -1, correction=0, keepdim=True)
        cooled = ((values - mean) / std.clamp_min(1e-6) * COOL_STD).clamp(-COOL_LIMIT, COOL_LIMIT)
        values = torch.where(cooldown, cooled, values)
    if tau is not None:
        values = values / tau
    tempered = values.to(logits.dtype)
    if bias is None:
        return tempered, tempered
    if bias.shape[-1] < logits.shape[-1]:  # Shared or empty experts follow the routed ones.
        bias = torch.nn.functional.pad(bias, (0, logits.shape[-1] - bias.shape[-1]))
    return tempered, (values + bias).to(logits.dtype)


def unbiased(weights: Tensor, ids: Tensor, tempered: Tensor, biased: Tensor, scoring: str, weighting: str) -> Tensor:
    """Scales each weight by its unbiased score over its biased one, which keeps any factor that the router adds.

    An id out of range, such as padding or a fused shared expert, keeps its weight.
    """
    if weighting == "constant":
        return weights
    index = ids.long().clamp(0, tempered.shape[-1] - 1)
    other = index != ids
    scores = LOG_SCORES[scoring](torch.stack([tempered, biased]).float())
    if weighting == "all":
        scores = scores.log_softmax(-1)
    scores = scores.gather(-1, index.expand(2, *index.shape)).masked_fill(other, -torch.inf)
    if weighting == "chosen":
        scores = scores.log_softmax(-1)
    return (weights * (scores[0] - scores[1]).exp().nan_to_num(1.0)).to(weights.dtype)


def by_expert(weights: Tensor, ids: Tensor, experts: int) -> Tensor:
    """[..., k], [..., k] -> [..., E], leaving out ids that are out of range."""
    index = torch.where((ids >= 0) & (ids < experts), ids, experts).long()
    table = torch.zeros(*ids.shape[:-1], experts + 1, device=ids.device, dtype=torch.float32)
    return table.scatter_add_(-1, index, weights.float())[..., :experts]


def find_weighting(select: Select, row: int, model: Model, device: torch.device) -> str | None:
    """Tries each weighting on made-up logits, with a bias that only confirms the choice. None if none undoes it."""
    random = torch.Generator().manual_seed(0)
    logits, push = (torch.rand(2, 64, model.experts, generator=random, device="cpu") * 2).float().to(device)
    try:
        with torch.no_grad():
            weights, ids = select(row, logits - 1)
            wanted = by_expert(weights, ids, model.experts)
            biased = logits - 1 + torch.where(wanted != 0, push, -push)
            weights, ids = select(row, biased.clone())
            errors = {}
            for name in WEIGHTINGS:
                undone = by_expert(unbiased(weights, ids, logits - 1, biased, model.scoring, name), ids, model.experts)
                errors[name] = float(((undone - wanted).abs().sum(-1) / wanted.abs().sum(-1)).median())
    except Exception:  # Such a router still takes a temperature.
        return None
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < 0.02 else None
