"""Applies the agent's tuning inside the engine, and predicts the effect of another."""
