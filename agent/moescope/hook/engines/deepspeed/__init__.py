"""The adapter for DeepSpeed-MoE."""
