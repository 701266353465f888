"""Counts each step's routes on the device, and publishes them."""
