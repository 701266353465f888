"""Roundings and faults to put into a Granite of any size, and take out again."""

import contextlib

import torch


class Damage(contextlib.ExitStack):
    def __init__(self, model):
        super().__init__()
        self.model, self.layers = model, model.model.layers

    def _blocks(self, layers):
        return [self.layers[layer].block_sparse_moe for layer in (range(len(self.layers)) if layers is None else layers)]

    def edit(self, weight, change):
        """`change` gives the new values, and may overwrite its argument."""
        self.callback(setattr, weight, "data", weight.data)
        weight.data = change(weight.data.clone())

    def experts(self, change, layers=None, names=("gate_up_proj", "down_proj")):
        for block in self._blocks(layers):
            for name in names:
                self.edit(getattr(block.experts, name), change)

    def routers(self, change, layers=None):
        for block in self._blocks(layers):
            self.edit(block.router.weight, change)

    def choices(self, change, layers=None):
        """`change` takes ids, weights and logits, and gives new ids and weights."""
        for block in self._blocks(layers):

            def hook(_, args, router=block.router):
                return (args[0], *change(args[1], args[2], args[0] @ router.weight.T))

            self.enter_context(block.experts.register_forward_pre_hook(hook))

    def positions(self, change):
        def hook(_, args, kwargs):
            if "position_ids" in kwargs:
                return args, kwargs | {"position_ids": change(kwargs["position_ids"])}
            return (args[0], change(args[1])), kwargs

        self.enter_context(self.model.model.rotary_emb.register_forward_pre_hook(hook, with_kwargs=True))

    def activations_in_bfloat16(self):
        for layer in self.layers:
            for module in (layer.input_layernorm, layer.post_attention_layernorm, layer.block_sparse_moe, layer):
                self.enter_context(module.register_forward_hook(lambda _, __, output: output.bfloat16().to(output.dtype)))


def rounded(bits, group=32):
    def change(weight):
        groups = weight.view(-1, min(group, weight.shape[-1]))
        step = groups.abs().amax(1, keepdim=True).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
        return groups.div_(step).round_().mul_(step).view_as(weight)

    return change


def fp8(weight):
    scale = weight.abs().amax((1, 2), keepdim=True) / 448
    return weight.div_(scale).to(torch.float8_e4m3fn).to(weight.dtype).mul_(scale)


def scaled(index, factor):
    def change(weight):
        weight[index] *= factor
        return weight

    return change


def swapped(first, second):
    def change(weight):
        weight[[first, second]] = weight[[second, first]]
        return weight

    return change


def _last_repeats_first(ids, weights, _):
    return ids.scatter(1, weights.argmin(1, True), ids.gather(1, weights.argmax(1, True))), weights


DOWN = ("down_proj",)
ROUNDINGS = {
    "activations in bfloat16": Damage.activations_in_bfloat16,
    "experts in FP8": lambda d: d.experts(fp8),
    "experts in 4 bits": lambda d: d.experts(rounded(4)),
    "routers in 4 bits": lambda d: d.routers(rounded(4)),
}
# The check's rules were developed on these.
KNOWN_FAULTS = {
    "expert 5 of layer 8 zeroed": lambda d: d.experts(scaled(5, 0), [8], DOWN),
    "experts 5 and 20 of layer 8 swapped": lambda d: d.experts(swapped(5, 20), [8]),
    "the last choice repeats the first": lambda d: d.choices(_last_repeats_first),
    "experts 0 to 3 zeroed in the last layer": lambda d: d.experts(scaled(slice(4), 0), [-1], DOWN),
    "experts 0 to 3 zeroed in every layer": lambda d: d.experts(scaled(slice(4), 0), None, DOWN),
    "router weights doubled": lambda d: d.routers(lambda weight: weight * 2),
    "mixing weights times 1.5": lambda d: d.choices(lambda ids, weights, _: (ids, weights * 1.5)),
    "positions doubled": lambda d: d.positions(lambda positions: positions * 2),
    "mixing weights not renormalised": lambda d: d.choices(lambda ids, _, logits: (ids, logits.softmax(1).gather(1, ids))),
    "positions restart every 64": lambda d: d.positions(lambda positions: positions % 64),
    "one weight of expert 5 in layer 8 times 65,536": lambda d: d.experts(scaled((5, 3, 7), 65536), [8], DOWN),
}
