"""Reads GPUs through NVML."""
