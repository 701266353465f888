"""Verdicts: whether an engine's routing is healthy."""
