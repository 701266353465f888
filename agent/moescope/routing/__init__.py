"""Step records, the measures on them, and what can be tuned. NumPy only."""
