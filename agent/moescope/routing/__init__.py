"""Step records, the measures on them, and the files that hold them. NumPy only."""
