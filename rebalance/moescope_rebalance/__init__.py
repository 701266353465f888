"""Rebalancing decisions on plain arrays, with no I/O. Each action has a module with `propose` and `verify`."""

# The action that cures each condition.
REMEDIES = {
    "cache_misses": "cache_size",
    "device_imbalance": "placement",
    "entropy_shift": "tau",
    "overflow": "capacity_factor",
    "hot_expert": "bias",
    "expert_imbalance": "bias",
}
