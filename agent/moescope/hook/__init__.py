"""The part that runs inside the engine."""
