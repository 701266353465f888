"""Carries out the decisions of `moescope_rebalance`, and what people ask for."""
