"""The expert cache for transformers models."""
