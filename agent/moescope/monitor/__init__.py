"""Follows the exchange folder: each engine's ranks, totals and sliding window."""
