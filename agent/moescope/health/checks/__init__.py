"""Judges a check against a reference: the loss says how bad it is, and the routers say where."""
