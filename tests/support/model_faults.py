"""Roundings and faults to put into a Granite of any size, and take out again."""

import contextlib

import torch


class Damage(contextlib.ExitStack):
    def __init__(self, model):
        super().__init__()
        self.model, self.layers = model, model.model.layers

    def _blocks(self, layers):
        return [
            self.layers[layer].block_sparse_moe for layer in (range(len(self.layers)) if layers is None else layers)
        ]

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
                self.enter_context(
                    module.register_forward_hook(lambda _, __, output: output.bfloat16().to(output.dtype))
                )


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
    "experts 24 to 31 zeroed in every layer": lambda d: d.experts(scaled(slice(24, 32), 0), None, DOWN),
    "router weights doubled": lambda d: d.routers(lambda weight: weight * 2),
    "mixing weights times 1.5": lambda d: d.choices(lambda ids, weights, _: (ids, weights * 1.5)),
    "positions doubled": lambda d: d.positions(lambda positions: positions * 2),
    "mixing weights not renormalised": lambda d: d.choices(
        lambda ids, _, logits: (ids, logits.softmax(1).gather(1, ids))
    ),
    "positions restart every 64": lambda d: d.positions(lambda positions: positions % 64),
    "one weight of expert 5 in layer 8 times 65,536": lambda d: d.experts(scaled((5, 3, 7), 65536), [8], DOWN),
}


def _rank_zeroed(first, last, layers=None, rounding=False):
    def fault(damage):
        damage.experts(scaled(slice(first, last + 1), 0), layers, DOWN)
        if rounding:
            damage.activations_in_bfloat16()

    where = "every layer" if layers is None else f"layer {layers[0]}"
    return f"experts {first} to {last} zeroed in {where}" + ", in bfloat16" * rounding, fault


# The rule for a whole rank's experts was developed on these.
RANK_FAULTS = dict(
    _rank_zeroed(*each)
    for each in [
        *((0, 7), (24, 31), (16, 31), (8, 15, None, True), (12, 15, None, True)),
        *((0, 15, [10]), (8, 15, [15]), (16, 23, [5], True), (24, 31, [20], True)),
    ]
)


def _attention(damage, layer, name, change):
    damage.edit(getattr(damage.layers[layer].self_attn, name).weight, change)


def _scale_attention(damage, factor):
    for layer in damage.layers:
        damage.callback(setattr, layer.self_attn, "scaling", layer.self_attn.scaling)
        layer.self_attn.scaling *= factor


def _set_epsilon(damage, epsilon):
    for layer in damage.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            damage.callback(setattr, norm, "variance_epsilon", norm.variance_epsilon)
            norm.variance_epsilon = epsilon


def _gate_and_up_swapped(weight):
    return weight.roll(weight.shape[1] // 2, 1)


def _random_expert(index):
    def change(weight):
        weight[index] = torch.randn(weight[index].shape, generator=torch.Generator().manual_seed(0)) * weight.std()
        return weight

    return change


# The rules were not developed on these. Each has the layer and the experts that it damages, where it has any.
NEW_FAULTS = {
    "a head of layer 12 zeroed": (lambda d: _attention(d, 12, "o_proj", scaled((slice(None), slice(64)), 0)), 12, []),
    "keys of layer 5 in reverse order": (lambda d: _attention(d, 5, "k_proj", lambda w: w.flip(0)), 5, []),
    "values of layer 17 halved": (lambda d: _attention(d, 17, "v_proj", lambda w: w / 2), 17, []),
    "attention scale doubled": (lambda d: _scale_attention(d, 2), 0, []),
    "first norm of layer 14 set to ones": (
        lambda d: d.edit(d.layers[14].input_layernorm.weight, torch.ones_like), 14, [],
    ),
    "second norm of layer 20 times 1.2": (
        lambda d: d.edit(d.layers[20].post_attention_layernorm.weight, lambda w: w * 1.2), 20, [],
    ),
    "epsilon of the norms at 0.01": (lambda d: _set_epsilon(d, 0.01), 0, []),
    "final norm times 0.5": (lambda d: d.edit(d.model.model.norm.weight, lambda w: w / 2), None, []),
    "gate and up swapped in layer 10": (lambda d: d.experts(_gate_and_up_swapped, [10], ("gate_up_proj",)), 10, []),
    "expert 27 of layer 19 random": (lambda d: d.experts(_random_expert(27), [19]), 19, [27]),
    "expert 11 of layer 3 times 2": (lambda d: d.experts(scaled(11, 2), [3], DOWN), 3, [11]),
    "experts 8 to 15 of layer 15 zeroed": (
        lambda d: d.experts(scaled(slice(8, 16), 0), [15], DOWN), 15, list(range(8, 16)),
    ),
    "experts of every layer permuted": (lambda d: d.experts(lambda w: w.roll(1, 0)), 0, []),
    "a NaN in expert 2 of layer 21": (lambda d: d.experts(scaled((2, 0, 0), torch.nan), [21], DOWN), 21, [2]),
    "experts in 3 bits": (lambda d: d.experts(rounded(3)), 0, []),
}  # fmt: skip
