"""Checks of a live engine: when they run, and how they are asked for."""
