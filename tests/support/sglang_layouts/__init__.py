"""Runs in the SGLang rig: layouts that need GPUs to serve, on the ranks of sglang_ranks.py.

Each function that takes no argument is a case.
"""
