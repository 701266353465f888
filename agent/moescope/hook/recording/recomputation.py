"""Routes of layers whose kernel keeps its choice of experts to itself, worked out again from their logits."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

SAMPLE_ROWS = 512  # of one step, at most. For 58 layers of 256 experts they take 29 MiB.
_UNWRITTEN = torch.finfo(torch.float32).min  # in a row's first column
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class RoutingRule:
    """How a router chooses: the top k of score + correction, among the experts of the best groups."""

    scoring: str = "softmax"
    correction: Tensor | None = None  # [E] the engine's own parameter, so that a reload is followed
    groups: int = 1
    chosen_groups: int = 1

    def __post_init__(self) -> None:
        if self.correction is not None and self.scoring not in _SCORES:
            raise ValueError(f"the scoring function {self.scoring!r} is not known")


def choose(logits: Tensor, rules: list[RoutingRule], top_k: int) -> Tensor:
    """The ids [L, T, k] for logits [L, T, E], under one rule for each layer. They may differ only in the correction."""
    rule, scores = rules[0], logits  # Every scoring function keeps the order of the logits.
    if corrections := [each.correction for each in rules if each.correction is not None]:
        scores = _SCORES[rule.scoring](logits) + torch.stack(corrections)[:, None]
    if rule.chosen_groups < rule.groups:
        grouped = scores.unflatten(-1, (rule.groups, -1))
        # As in DeepSeek-V3 and -V2: a group counts for its best two experts with a correction, and its best without.
        worth = grouped.topk(2 if corrections else 1, sorted=False).values.sum(-1)
        losers = worth.topk(rule.groups - rule.chosen_groups, largest=False, sorted=False).indices
        scores = grouped.scatter(2, losers[..., None].expand(-1, -1, -1, grouped.shape[-1]), -torch.inf).flatten(2)
    return scores.topk(top_k, sorted=False).indices


class Recomputation:
    """Each layer copies its logits into a fixed buffer, and `count` routes all layers at once, outside the graph.

    A step of more than SAMPLE_ROWS tokens is cut into that many runs, and one token at random stands for each run. The
    layers copy through a table of places, so the same captured kernel serves every step, sampled or not.
    """

    def __init__(
        self, rules: Mapping[int, RoutingRule], shape: tuple[int, int, int], max_tokens: int, device: torch.device
    ) -> None:
        """`rules` are by row. `shape` is the model's layers, experts and top-k."""
        self._layers, self._experts, self._top_k = shape
        alike: dict[object, list[int]] = defaultdict(list)
        for row, rule in sorted(rules.items()):
            alike[rule.scoring, rule.correction is None, rule.groups, rule.chosen_groups].append(row)
        rows = [row for group in alike.values() for row in group]
        self._groups = [[rules[row] for row in group] for group in alike.values()]
        self._rows = torch.tensor(rows, device="cpu").to(device, non_blocking=True)  # It may be made between steps.
        order = [rows.index(row) if row in rules else 0 for row in range(self._layers)]  # each row's place among them
        self._order = torch.tensor(order, device="cpu").to(device, non_blocking=True)
        # The last place of each layer takes every token that is not wanted.
        self._logits = torch.zeros(len(rows), SAMPLE_ROWS + 1, self._experts, dtype=torch.float32, device=device)
        self._buffers = dict(zip(rows, self._logits.unbind(), strict=True))
        self._numbers = torch.arange(max(max_tokens, SAMPLE_ROWS + 1), device=device)
        self._places = self._numbers.clamp(max=SAMPLE_ROWS)
        # Drawn once, so that the engine's own random numbers stay as they are.
        chances = torch.rand(2 * SAMPLE_ROWS, generator=torch.Generator().manual_seed(0), device="cpu")
        self._chances = chances.to(device, non_blocking=True)
        self._sample: tuple[Tensor, Tensor] | None = None  # the tokens picked, and how many each stands for
        self._samples = 0
        self._counted: tuple[Tensor, Tensor] | None = None  # the ids and weights behind the last count

    @property
    def is_sampling(self) -> bool:
        return self._sample is not None

    def begin(self, tokens: int) -> None:
        self._logits[:, : min(tokens, SAMPLE_ROWS), 0].fill_(_UNWRITTEN)
        if tokens > SAMPLE_ROWS:
            self._samples += 1
            starts = self._numbers[: SAMPLE_ROWS + 1] * tokens // SAMPLE_ROWS
            sizes = starts.diff()
            picks = starts[:-1] + (self._chances[self._samples % SAMPLE_ROWS :][:SAMPLE_ROWS] * sizes).long()
            self._places.fill_(SAMPLE_ROWS).index_copy_(0, picks, self._numbers[:SAMPLE_ROWS])
            self._sample = picks, sizes
        elif self._sample is not None:
            torch.clamp(self._numbers, max=SAMPLE_ROWS, out=self._places)
            self._sample = None

    def write(self, rows: int | slice, logits: Tensor, start: int) -> None:
        """logits [T, E] of the batch's tokens from `start` on, or [R, T, E] of a slice. It may run inside a graph."""
        places, logits = self._places[start : start + logits.shape[-2]], logits[..., : self._experts].float()
        if isinstance(rows, slice):
            self._logits.index_put_((self._order[rows, None], places), logits)
        else:
            self._buffers[rows].index_copy_(0, places, logits)

    def fill_in(self, ids: Tensor, logits: Tensor) -> Tensor:
        """ids [L, n, k], with this one's layers routed from logits [L, n, E] where they gave none."""
        given = ids[self._rows]
        return ids.index_copy(0, self._rows, given.where(given >= 0, self._choose(logits[self._rows]).to(ids.dtype)))

    def count(self, tokens: int, valid: Tensor | None = None) -> Tensor:
        """The routes [L, E] of the batch's first `tokens`, where `valid`. A row that no layer wrote counts nothing."""
        logits = self._logits[:, : SAMPLE_ROWS if self._sample else tokens]
        ids = self._choose(logits)
        weights = (logits[..., 0] != _UNWRITTEN).int()
        if self._sample:
            picks, sizes = self._sample
            weights *= (sizes * (picks < tokens)).int()
        if valid is not None and tokens:
            weights *= valid[self._sample[0].clamp(max=tokens - 1)] if self._sample else valid
        self._counted = ids, weights
        counts = weights.new_zeros(len(ids), self._experts)
        counts.scatter_add_(1, ids.flatten(1), weights[..., None].expand(ids.shape).flatten(1))
        return counts.new_zeros(self._layers, self._experts).index_copy_(0, self._rows, counts)

    def with_counted(self, ids: Tensor) -> Tensor | None:
        """ids [L, T, k], with the routes of the last `count` where a layer gave none. None if that took a sample."""
        if self._sample or self._counted is None:
            return None
        counted, weights = self._counted
        given = ids[self._rows]
        return ids.index_copy(
            0, self._rows, given.where((given >= 0) | (weights[..., None] == 0), counted.to(ids.dtype))
        )

    def _choose(self, logits: Tensor) -> Tensor:
        parts = zip(logits.split([len(rules) for rules in self._groups]), self._groups, strict=True)
        chosen = [choose(own, rules, self._top_k) for own, rules in parts]
        return chosen[0] if len(chosen) == 1 else torch.cat(chosen)
