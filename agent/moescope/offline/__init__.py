"""What loads a model by itself, with no server."""
