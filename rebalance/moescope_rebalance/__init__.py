"""Rebalancing decisions on plain arrays, with no I/O."""
