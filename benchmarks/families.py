"""Builds every transformers family with routed experts tiny, and compares the hook's counts with an independent one."""

import inspect
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers

import moescope
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from tests.support.models import TINY, chosen_ids, count, left_padded, published

MAX_PARAMETERS = 30_000_000
SIZES = TINY | dict(  # noqa: C408
    moe_num_experts=8, moe_k=2, moe_topk=2, top_k_experts=2, enable_moe_block=True, n_shared_experts=1,
    num_dense_layers=1, mamba_n_heads=4, mamba_d_state=4, mamba_chunk_size=8,
)  # fmt: skip


def text_configs():
    """{family: config class}, with the text part of a multimodal family."""
    root = Path(transformers.__file__).parent / "models"
    configs = {}
    for name, config in transformers.CONFIG_MAPPING.items():
        family = config.__module__.split(".")[-2]
        if name == family or family not in configs:
            configs[family] = config
    for family, config in configs.items():
        source = root / family / f"modeling_{family}.py"
        if family in (sys.argv[1:] or [family]) and source.exists() and "self.experts = " in source.read_text():
            yield family, config().get_text_config().__class__ if config.sub_configs else config


def attempts(config):
    """Smaller and smaller changes to the defaults, since families tie their sizes together in different ways."""
    default = config()
    sizes = {name: value for name, value in SIZES.items() if hasattr(config, name) or name in default.attribute_map}
    for name, value in vars(default).items():
        if name not in sizes and isinstance(value, int) and value > 1000 and ("size" in name or "dim" in name):
            sizes[name] = 128 if "vocab" in name else 32
    yield sizes
    yield sizes | {"num_hidden_layers": 6}
    yield sizes | {"layer_types": ["full_attention"] * 3}
    yield sizes | {"head_dim": 128, "hidden_size": 512}  # Multimodal position embeddings have a fixed width.
    yield sizes | {"num_experts_per_tok": 1}
    yield sizes | {"sliding_window": 64, "mlp_layer_types": ["sparse"] * 3}
    yield {name: value for name, value in sizes.items() if "head" not in name} | {"num_hidden_layers": 6}
    yield {name: value for name, value in sizes.items() if name != "num_hidden_layers" and "head" not in name}


def build(config, batch):
    module = inspect.getmodule(transformers.MODEL_MAPPING.get(config, None)) or __import__(
        config.__module__.replace("configuration_", "modeling_"), fromlist=["*"]
    )
    name = config.__name__.removesuffix("Config")
    kind = getattr(module, f"{name}Model", None) or getattr(module, f"{name.removesuffix('Text')}Model")
    for sizes in attempts(config):
        try:
            with torch.device("meta"):
                if kind(config(**sizes)).num_parameters() > MAX_PARAMETERS:
                    continue
            model = kind(config(**sizes)).eval()
            if any(path.endswith(".experts") for path, _ in model.named_modules()):
                return model, model(**batch, use_cache=False)[0]
        except Exception as error:
            if sys.argv[1:]:  # Families that were asked for by name say why.
                print(f"{name}: {error!r:.200}", file=sys.stderr)
    raise LookupError


def outcome(config):
    batch = left_padded([9, 3, 6])
    try:
        model, plain = build(config, batch)
    except Exception:
        return "Not tried: it does not run when built tiny"
    with tempfile.TemporaryDirectory() as folder:
        try:
            handle = moescope.attach(model, folder)
        except MoescopeError:
            return "Refused with an error"
        with handle, chosen_ids(model) as calls:
            watched = model(**batch, use_cache=False)[0]
        (state,) = published(Folder.at(folder))
    expected = count(calls, [batch["attention_mask"]], state.identity.model.experts)
    if not (np.array_equal(state.totals.counts, expected) and torch.allclose(plain, watched, 0, 0, equal_nan=True)):
        return "Wrong"
    if state.totals.invalid.any() or state.totals.positions_invalid.any() or state.reports.unavailable:
        return "Exact, but its audits fail"
    return "Exact, with entropy" if state.totals.sampled.any() else "Exact, without entropy"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    families = defaultdict(list)
    with torch.no_grad():
        for name, config in text_configs():
            families[outcome(config)].append(name)
    print("| Result | Families |\n|---|---|")
    for result, names in sorted(families.items()):
        print(f"| {result} ({len(names)}) | {', '.join(sorted(names))} |")


if __name__ == "__main__":
    main()
