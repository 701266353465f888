"""Peers: what agents take from each other, and changes to all of them."""
