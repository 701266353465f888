"""Tiny models of real families, and a count of their routes that shares no code with the hook."""

import contextlib
import functools

import numpy as np
import torch
import transformers

from moescope.exchange.decoding import decode_state
from moescope.exchange.frames import read_frame

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

TINY = dict(  # noqa: C408
    vocab_size=128, hidden_size=32, intermediate_size=16, moe_intermediate_size=16, shared_expert_intermediate_size=16,
    num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=4, head_dim=8, max_position_embeddings=8192,
    num_experts=8, num_local_experts=8, n_routed_experts=8, num_experts_per_tok=2, n_group=2, topk_group=1,
    first_k_dense_replace=1, kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8,
    expert_layer_period=2, expert_layer_offset=0, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False,
    pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.2,
)  # fmt: skip


def tiny_config(family, **changes):
    config = transformers.CONFIG_MAPPING[family]
    default = config()
    return config(**{name: value for name, value in TINY.items() if hasattr(default, name)} | changes)


def tiny_model(family="granitemoe", seed=0, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.2)
    return model


def left_padded(lengths, seed=0):
    ids = torch.randint(3, 128, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


@contextlib.contextmanager
def chosen_ids(model):
    """Yields {layer number: [the ids of each call]}, through ordinary torch hooks."""
    calls, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            kept = calls[next(int(part) for part in name.split(".") if part.isdigit())] = []
            block = model.get_submodule(name.removesuffix(".experts"))
            hooks.append(module.register_forward_pre_hook(functools.partial(_keep_ids, kept, block)))
    yield calls
    for hook in hooks:
        hook.remove()


def _keep_ids(kept, block, experts, args):
    if len(args) > 1:
        kept.append(args[1].clone())
    else:  # Llama 4 gives every token to every expert, as zeros where the expert was not chosen.
        given = args[0].view(experts.num_experts, -1, args[0].shape[-1]).any(-1).T
        kept.append(given.byte().topk(block.top_k).indices)


def count(calls, masks, experts):
    """[L, E] from `chosen_ids`, with one mask of real tokens per call."""
    rows = []
    for kept in calls.values():
        real = [ids.reshape(-1, ids.shape[-1])[mask.flatten().bool()] for ids, mask in zip(kept, masks, strict=True)]
        rows.append(np.bincount(torch.cat(real).flatten().numpy(), minlength=experts)[:experts])
    return np.array(rows)


def generation_masks(prompt_mask, output, eos):
    """The real tokens of each pass of `generate`: the prompts, then one token of each row that has not ended."""
    new = output[:, prompt_mask.shape[1] :]
    running = (new == eos).cumsum(1) == 0
    return [prompt_mask, *running[:, :-1].T]


def published(folder):
    """The state of each rank in the exchange folder, oldest first."""
    states = [decode_state(read_frame(path)) for path in folder.ranks.glob("*.state")]
    return sorted(states, key=lambda state: state.started)
